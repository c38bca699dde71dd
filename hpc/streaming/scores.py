"""RealPDE's official scores, from sums over windows that can be merged in any grouping."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from datastore import InputError
from hpc.streaming.config import Scoring

_WEIGHTS, _POWER = {"rel_l2": 0.5, "tke": 0.1, "mvpe": 0.1, "time": 0.1, "sps": 0.2}, 0.6854
_REFERENCE_SECONDS = 0.72896
#: E033's time score. Held at this, `final` compares accuracy alone, on any machine.
FIXED_TIME = 88.185671
SUMS = ("windows", "e1", "e2", "e3", "elements", "covered", "width", "sps", "invalid", "seconds")


def _relative(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.sqrt(np.square(a - b).sum()) / max(np.sqrt(np.square(b).sum()), 1e-8))


def energy(window: np.ndarray) -> np.ndarray:
    """½(var_t u + var_t v) for each cell of (time, row, column, 2)."""
    return window.var(0).sum(-1) / 2


def window_sums(forecast: np.ndarray, bounds: Any, truth: np.ndarray, scoring: Scoring) -> dict[str, float]:
    """One window's share of the scores. Arrays are (time, row, column, u and v); `bounds` is (lower, upper) or None."""
    forecast, truth = forecast.astype(np.float64), truth.astype(np.float64)
    lower, upper = (forecast - 0.05 * abs(forecast), forecast + 0.05 * abs(forecast)) if bounds is None else bounds
    sums = dict.fromkeys(SUMS, 0.0) | {"windows": 1.0}
    if not all(np.isfinite(x).all() for x in (forecast, lower, upper)) or (lower > upper).any():
        return sums | {"invalid": 1.0}
    rows, columns = scoring.probes(*truth.shape[1:3])
    means = forecast.mean(0)[rows], truth.mean(0)[rows]
    errors = [_relative(forecast, truth), _relative(energy(forecast), energy(truth))]
    errors.append(float(np.mean([_relative(means[0][:, column], means[1][:, column]) for column in columns])))
    accuracy = sum(weight * 0.5 / (0.5 + error) for weight, error in zip((0.5, 0.3, 0.2), errors, strict=True))
    scored, width = truth != 0, np.subtract(upper, lower, dtype=np.float64)
    covered = scored & (lower <= truth) & (truth <= upper)
    sums |= dict(zip(("e1", "e2", "e3"), errors, strict=True))
    sums |= {"elements": float(scored.sum()), "covered": float(covered.sum()), "width": float(width[scored].sum())}
    return sums | {"sps": float(accuracy * np.exp(-width[covered] / scoring.sigma).sum())}


def final(scores: dict[str, float]) -> float:
    """The power mean that competitors recovered from the leaderboard."""
    return sum(weight * scores[name] ** _POWER for name, weight in _WEIGHTS.items()) ** (1 / _POWER)


def from_sums(windows: list[dict[str, float]]) -> dict[str, float]:
    """One non-finite value or reversed bound makes every score zero."""
    total = {key: sum(window[key] for window in windows) for key in SUMS}
    count, elements = total["windows"], max(total["elements"], 1)
    scores = {
        name: 100 / (1 + 0.5 * total[key] / count) for name, key in (("rel_l2", "e1"), ("tke", "e2"), ("mvpe", "e3"))
    }
    scores["sps"] = 100 * total["sps"] / elements
    scores["final_fixed_time"] = final(scores | {"time": FIXED_TIME})
    if total["seconds"]:
        scores["time"] = 100 / (1 + (total["seconds"] / count / _REFERENCE_SECONDS) ** 0.5)
        scores["final"] = final(scores)
    scores = dict.fromkeys(scores, 0.0) if total["invalid"] else scores
    return scores | {"coverage": total["covered"] / elements}


class _FileScoring(Scoring):
    #: The mean time of a step. Without it there is no `time` or `final`.
    seconds: float = 0


def _arrays(path: Path, *names: str) -> list[Any]:
    try:
        with np.load(path) as file:
            if names[0] not in file:
                raise InputError(f"{path} has no array named {names[0]}; it has {', '.join(file)}")
            found = [file.get(name) for name in names]
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}") from error
    for name, values in zip(names, found, strict=True):
        if values is not None and (
            values.ndim != 5 or values.shape[-1] not in (2, 3) or not values.size or values.dtype.kind != "f"
        ):
            raise InputError(
                f"{path}: {name} is {values.dtype} {values.shape}, not floats of (window, time, row, column, 2 or 3)"
            )
    return [None if values is None else values[..., :2] for values in found]


def score_files(predictions: Path, targets: Path, settings: dict[str, Any]) -> dict[str, Any]:
    scoring = _FileScoring.parse(settings, "settings")
    (forecast, lower, upper), (truth,) = (
        _arrays(predictions, "prediction", "lower", "upper"),
        _arrays(targets, "target"),
    )
    if (lower is None) != (upper is None) or any(
        x is not None and x.shape != truth.shape for x in (forecast, lower, upper)
    ):
        raise InputError(f"{predictions} must hold prediction, and both bounds or neither, in the shape of {targets}")
    if not np.isfinite(truth).all() or scoring.seconds < 0:
        raise InputError(
            f"{targets} holds NaN or infinite values" if scoring.seconds >= 0 else "seconds cannot be negative"
        )
    bounds = [None] * len(truth) if lower is None else zip(lower, upper, strict=True)
    windows = [
        window_sums(f, b, t, scoring) | {"seconds": scoring.seconds}
        for f, b, t in zip(forecast, bounds, truth, strict=True)
    ]
    bad = [index for index, window in enumerate(windows) if window["invalid"]]
    return from_sums(windows) | {
        "notes": [
            f"Window {index} has a non-finite value or reversed bounds, so every score is 0." for index in bad[:1]
        ]
    }
