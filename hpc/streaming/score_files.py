"""`eddyline score`: anyone's forecast and its truth, as two .npz files."""

import zipfile
from pathlib import Path

import numpy as np
from pydantic import NonNegativeFloat

from datastore import InputError
from hpc.engine.metadata import Json
from hpc.streaming.config import Scoring
from hpc.streaming.scores import from_sums, window_sums


class _FileScoring(Scoring):
    #: The mean time of a step. Without it there is no `time` or `final`.
    seconds: NonNegativeFloat = 0


def _arrays(path: Path, required: str, *optional: str) -> dict[str, np.ndarray]:
    """Those of the named arrays that the file has, as (window, time, row, column, u and v)."""
    try:
        with np.load(path) as file:
            if required not in file:
                raise InputError(f"{path} has no array named {required}; it has {', '.join(file)}")
            found = {name: file[name] for name in (required, *optional) if name in file}
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}") from error
    for name, values in found.items():
        if values.ndim != 5 or values.shape[-1] not in (2, 3) or not values.size or values.dtype.kind != "f":
            raise InputError(
                f"{path}: {name} is {values.dtype} {values.shape}, not floats of (window, time, row, column, 2 or 3)"
            )
    return {name: values[..., :2] for name, values in found.items()}


def score_files(predictions: Path, targets: Path, settings: Json) -> Json:
    """The official scores and VRMSE, by name, and `notes`. Like the official scorer, it assumes RealPDE's σ."""
    scoring = _FileScoring.parse(settings, "settings")
    given, truth = _arrays(predictions, "prediction", "lower", "upper"), _arrays(targets, "target")["target"]
    if ("lower" in given) != ("upper" in given) or any(values.shape != truth.shape for values in given.values()):
        raise InputError(f"{predictions} must hold prediction, and both bounds or neither, in the shape of {targets}")
    if np.isinf(truth).any():
        raise InputError(f"{targets} holds infinite values")
    windows = []
    notes: list[str] = []
    for index, target in enumerate(truth):
        if np.isnan(target).any(-1).all():
            raise InputError(f"window {index} of {targets} holds only NaN, so it cannot be scored")
        bounds = (given["lower"][index], given["upper"][index]) if "lower" in given else None
        sums = window_sums(given["prediction"][index], bounds, target, scoring)
        windows.append(sums._replace(seconds=scoring.seconds))
        if sums.invalid and not notes:
            notes.append(f"Window {index} has a non-finite value or reversed bounds, so every score is 0.")
    return {**from_sums(windows), "notes": notes}
