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


def mean_and_energy(window: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's mean (u, v) and ½(var_t u + var_t v), over the frames in which it is `known`, or 0 if there is none.

    `known` has the window's shape, and the window is zero elsewhere.
    """
    frames = np.maximum(known.sum(0, dtype=np.int16), 1)
    mean = window.sum(0) / frames
    swing = (window - mean) * known
    variance = np.einsum("t...,t...->...", swing, swing) / frames
    return mean, (variance[..., 0] + variance[..., 1]) / 2


def known_in(truth: np.ndarray) -> np.ndarray:
    """True for both components of each cell in which neither is NaN."""
    known = ~np.isnan(truth)
    return known if known.all() else known & known[..., ::-1]


def _relative(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or _ZERO_SIZE))


def _probe_error(mean: np.ndarray, true_mean: np.ndarray, known: np.ndarray, scoring: Scoring) -> float:
    """The mean over the probe columns that are not masked. If all are, the whole mean field is the probe."""
    rows, columns = scoring.probes(*mean.shape[:2])
    errors = [_relative(mean[rows, c], true_mean[rows, c]) for c in columns if known[:, rows, c].any()]
    return float(np.mean(errors)) if errors else _relative(mean, true_mean)


def _vrmse(forecast: np.ndarray, truth: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """For each frame and component that varies, the RMS error over the truth's standard deviation in space.

    This is The Well's VRMSE, whose variance is the unbiased one, without the constant that it adds to that.
    """
    cells, ratios = measured.reshape(len(truth), -1), []
    count = np.maximum(np.count_nonzero(cells, axis=1), 1)
    for component in range(2):
        ours, theirs = (x[..., component].reshape(cells.shape) for x in (forecast, truth))
        error, swing = (ours - theirs) * cells, (theirs - (theirs.sum(1) / count)[:, None]) * cells
        mean_square = np.einsum("tc,tc->t", error, error) / count
        variance = np.einsum("tc,tc->t", swing, swing) / np.maximum(count - 1, 1)
        ratios.append(mean_square[variance > 0] / variance[variance > 0])
    return np.sqrt(np.concatenate(ratios))


def window_sums(
    forecast: np.ndarray,
    bounds: Sequence[np.ndarray] | None,
    truth: np.ndarray,
    scoring: Scoring,
    sigma: Sequence[float] = (OFFICIAL_SIGMA, OFFICIAL_SIGMA),
) -> WindowSums:
    """`bounds` is (lower, upper). `sigma` is the width constant for u and for v, unless `scoring` gives one."""
    if bounds is None:
        half_width = _DEFAULT_HALF_WIDTH * abs(forecast.astype(np.float64))
        bounds = forecast - half_width, forecast + half_width
    known, (lower, upper) = known_in(truth), bounds
    if not known.all():
        forecast, lower, upper, truth = (np.where(known, x, 0) for x in (forecast, lower, upper, truth))
    if not all(np.isfinite(x).all() for x in (forecast, lower, upper)) or (lower > upper).any():
        return WindowSums(invalid=1.0)
    forecast, truth = forecast.astype(np.float64), truth.astype(np.float64)
    (mean, energy), (true_mean, true_energy) = mean_and_energy(forecast, known), mean_and_energy(truth, known)
    e1, e2 = _relative(forecast, truth), _relative(energy, true_energy)
    e3 = _probe_error(mean, true_mean, known, scoring)
    accuracy = sum(share * 0.5 / (0.5 + error) for share, error in zip(_SHARES, (e1, e2, e3), strict=True))
    scored, width = truth != 0, np.subtract(upper, lower, dtype=np.float64)
    covered = scored & (lower <= truth) & (truth <= upper)
    vrmse = _vrmse(forecast, truth, scored[..., 0] | scored[..., 1])
    sigmas = np.tile((scoring.sigma, scoring.sigma) if scoring.sigma else sigma, (truth.shape[2], 1))  # along a row
    return WindowSums(
        e1=e1,
        e2=e2,
        e3=e3,
        elements=float(np.count_nonzero(scored)),
        covered=float(np.count_nonzero(covered)),
        width=float(width[scored].sum()),
        sps=float(accuracy * np.exp(-(width / sigmas)[covered]).sum()),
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
