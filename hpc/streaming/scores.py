"""RealPDE's official scores and VRMSE, from sums over windows that can be merged in any grouping.

Arrays are (time, row, column, u and v) in physical units. A cell that is NaN in the truth counts in no score.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpc.streaming.config import Scoring
from hpc.streaming.data import OFFICIAL_SIGMA

#: `final` is a power mean of the five scores, which competitors recovered from the leaderboard.
_WEIGHTS, _POWER = {"rel_l2": 0.5, "tke": 0.1, "mvpe": 0.1, "time": 0.1, "sps": 0.2}, 0.6854
#: The official constants: the step that scores 50 for time, the shares of e1, e2 and e3 in `sps`, the half-width of a
#: forecast without bounds over its size, and what stands in for the size of a truth that is zero.
_REFERENCE_SECONDS, _SHARES, _DEFAULT_HALF_WIDTH, _ZERO_SIZE = 0.72896, (0.5, 0.3, 0.2), 0.05, 1e-8
#: E033's time score. Held at this, `final` compares accuracy alone, on any machine.
FIXED_TIME = 88.185671


class WindowSums(NamedTuple):
    """One window's share of the scores, or several windows' added up."""

    windows: float = 1.0
    #: The relative errors of the field, of its kinetic energy and of its mean at the probes.
    e1: float = 0.0
    e2: float = 0.0
    e3: float = 0.0
    #: The measured values, those of them inside their intervals, and the sums of their widths and of their `sps`.
    elements: float = 0.0
    covered: float = 0.0
    width: float = 0.0
    sps: float = 0.0
    #: Windows with a value that is not finite, or with reversed bounds.
    invalid: float = 0.0
    seconds: float = 0.0
    #: The sum of VRMSE over the components of frames, and their number.
    vrmse: float = 0.0
    fields: float = 0.0


def known_mean(values: np.ndarray, known: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """The mean of the values where `known` is true, or 0 where none is."""
    return values.sum(axis, where=known) / np.maximum(known.sum(axis), 1)


def energy(window: np.ndarray, known: np.ndarray) -> np.ndarray:
    """½(var_t u + var_t v) for each cell, over the frames in which it is `known`."""
    return known_mean(np.square(window - known_mean(window, known)), known).sum(-1) / 2


def _relative(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.sqrt(np.square(a - b).sum()) / (np.sqrt(np.square(b).sum()) or _ZERO_SIZE))


def _probe_error(forecast: np.ndarray, truth: np.ndarray, known: np.ndarray, scoring: Scoring) -> float:
    """The mean over the probe columns that are not masked. If all are, the whole mean field is the probe."""
    rows, columns = scoring.probes(*truth.shape[1:3])
    ours, theirs = known_mean(forecast, known), known_mean(truth, known)
    errors = [_relative(ours[rows, c], theirs[rows, c]) for c in columns if known[:, rows, c].any()]
    return float(np.mean(errors)) if errors else _relative(ours, theirs)


def _vrmse(forecast: np.ndarray, truth: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """For each frame and component that varies, the RMS error over the truth's standard deviation in space.

    This is The Well's VRMSE, whose variance is the unbiased one, without the constant that it adds to that.
    """
    # Space goes last, where sums over it are quick.
    error, values = (np.moveaxis(x, -1, 1).reshape(len(truth), 2, -1) for x in (forecast - truth, truth))
    cells = measured.reshape(len(truth), 1, -1)
    count = cells.sum(-1)
    spread = known_mean(np.square(values - known_mean(values, cells, -1)[..., None]), cells, -1)
    variance = spread * count / np.maximum(count - 1, 1)
    return np.sqrt(known_mean(np.square(error), cells, -1)[variance > 0] / variance[variance > 0])


def window_sums(
    forecast: np.ndarray,
    bounds: Sequence[np.ndarray] | None,
    truth: np.ndarray,
    scoring: Scoring,
    sigma: Sequence[float] = (OFFICIAL_SIGMA, OFFICIAL_SIGMA),
) -> WindowSums:
    """`bounds` is (lower, upper). `sigma` is the width constant for u and for v, unless `scoring` gives one."""
    known = ~np.isnan(truth[..., :1] + truth[..., 1:])
    forecast, truth = (np.where(known, x, 0).astype(np.float64) for x in (forecast, truth))
    if bounds is None:
        half_width = _DEFAULT_HALF_WIDTH * abs(forecast)
        lower, upper = forecast - half_width, forecast + half_width
    else:
        lower, upper = (np.where(known, bound, 0) for bound in bounds)
    if not all(np.isfinite(x).all() for x in (forecast, lower, upper)) or (lower > upper).any():
        return WindowSums(invalid=1.0)
    e1, e2 = _relative(forecast, truth), _relative(energy(forecast, known), energy(truth, known))
    e3 = _probe_error(forecast, truth, known, scoring)
    accuracy = sum(share * 0.5 / (0.5 + error) for share, error in zip(_SHARES, (e1, e2, e3), strict=True))
    scored, width = truth != 0, np.subtract(upper, lower, dtype=np.float64)
    covered = scored & (lower <= truth) & (truth <= upper)
    vrmse = _vrmse(forecast, truth, scored[..., 0] | scored[..., 1])
    return WindowSums(
        e1=e1,
        e2=e2,
        e3=e3,
        elements=float(scored.sum()),
        covered=float(covered.sum()),
        width=float(width[scored].sum()),
        sps=float(accuracy * np.exp(-(width / (scoring.sigma or np.array(sigma)))[covered]).sum()),
        vrmse=float(vrmse.sum()),
        fields=float(len(vrmse)),
    )


def final(scores: Mapping[str, float]) -> float:
    """The leaderboard's score, from `rel_l2`, `tke`, `mvpe`, `time` and `sps`."""
    return sum(weight * scores[name] ** _POWER for name, weight in _WEIGHTS.items()) ** (1 / _POWER)


def from_sums(windows: Sequence[WindowSums]) -> dict[str, float]:
    """The scores by name. One invalid window makes every official score zero, and leaves no VRMSE."""
    total = WindowSums(*map(sum, zip(*windows, strict=True)))
    elements = max(total.elements, 1)
    errors = {"rel_l2": total.e1, "tke": total.e2, "mvpe": total.e3}
    scores = {name: 100 / (1 + 0.5 * error / total.windows) for name, error in errors.items()}
    scores["sps"] = 100 * total.sps / elements
    scores["final_fixed_time"] = final(scores | {"time": FIXED_TIME})
    if total.seconds:
        scores["time"] = 100 / (1 + (total.seconds / total.windows / _REFERENCE_SECONDS) ** 0.5)
        scores["final"] = final(scores)
    if total.invalid:
        scores = dict.fromkeys(scores, 0.0)
    elif total.fields:
        scores = {"vrmse": total.vrmse / total.fields} | scores
    return scores | {"coverage": total.covered / elements}
