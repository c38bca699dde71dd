"""Finds the time step among time stamps that may be rounded, and the gaps that separate trajectories."""

import itertools
from collections.abc import Callable

import numpy as np

from datastore.common.errors import InputError

#: A gap of more steps than this starts a new trajectory; a shorter one means that files are missing.
LONGEST_GAP = 10
#: A solver with an adaptive step saves its frames up to about this share of a step early or late.
_JITTER = 0.1
_MOST_DECIMALS = 9


def _resolution(times: np.ndarray) -> float:
    """The unit of the last decimal place that the stamps use, to which they may have been rounded."""
    for decimals in range(_MOST_DECIMALS):
        if np.allclose(times, times.round(decimals), rtol=1e-13, atol=0):
            return 10.0**-decimals
    in_float32 = np.array_equal(times, times.astype(np.float32))
    return float(np.spacing(np.abs(times).max().astype(np.float32))) if in_float32 else 0.0


def _single_steps(times: np.ndarray, expected: float | None = None) -> tuple[np.ndarray, float, float]:
    """Which gaps are one step long, their mean, and how far rounding or jitter may move a stamp."""
    gaps, resolution = np.diff(times), _resolution(times)
    shortest = gaps.min()
    # Gaps of one and of two units of rounding could also be a step and a missing frame. Only `expected` can tell.
    if shortest < 1.5 * resolution and not (expected and 1.01 * resolution < expected < 1.99 * resolution):
        resolution = 0.0
    usual = float(np.median(gaps[gaps <= 1.5 * shortest + resolution]))
    slack = max(resolution, _JITTER * usual) * 1.001
    single = np.abs(gaps - usual) <= slack
    return single, float(gaps[single].mean()), slack


def _stretches(single: np.ndarray) -> list[range]:
    edges = [0, *(np.flatnonzero(~single) + 1).tolist(), len(single) + 1]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def _drift(times: np.ndarray) -> np.ndarray:
    return np.abs(times - np.linspace(times[0], times[-1], len(times)))


def has_gaps(times: np.ndarray) -> bool:
    """Whether the stamps rise by one step at a time, except where frames are missing."""
    gaps = np.diff(times)
    if not len(gaps) or not (gaps > 0).all():
        return False
    single, step, _ = _single_steps(times)
    return bool(not single.all() and (gaps[~single] >= 1.5 * step).all())


def with_step(times: np.ndarray, dt: float) -> np.ndarray:
    """Rising stamps, rescaled so that one step is `dt`. Rounding is undone; gaps and real unevenness stay."""
    if len(times) < 2:
        return times
    single, step, slack = _single_steps(times, dt)
    longest = max(map(len, _stretches(single)))
    already_in_units = abs(step - dt) * (longest - 1) <= slack
    scaled = times * (1 if already_in_units else dt / step)
    for frames in _stretches(single):
        if _drift(times[frames]).max() <= slack:
            scaled[frames] = scaled[frames.start] + dt * np.arange(len(frames))
    return scaled.round(12)


def divide(times: np.ndarray, split_gaps: bool, where: Callable[[int], str]) -> tuple[list[range], float | None]:
    """The evenly spaced stretches of rising stamps, and their step. `where` names a frame's file for messages."""
    if len(times) < 2:
        return [range(len(times))], None
    gaps = np.diff(times)
    if not (gaps > 0).all():
        index = int(np.argmin(gaps > 0))
        raise InputError(f"time does not rise after t = {times[index]:g} ({where(index)}). --dt sets the step.")
    single, step, slack = _single_steps(times)

    def uneven(index: int) -> InputError:
        return InputError(
            f"the time step changes at t = {times[index]:g} ({where(index)}): it runs from {gaps.min():g} to "
            f"{gaps[gaps < 2 * step].max():g}, and a store has one. Choose an even stretch with --frames."
        )

    for index in np.flatnonzero(~single).tolist():
        if gaps[index] < 1.5 * step:
            raise uneven(index)
        if gaps[index] <= (LONGEST_GAP + 0.5) * step and not split_gaps:
            raise InputError(
                f"frames are missing between t = {times[index]:g} ({where(index)}) and t = {times[index + 1]:g}, "
                f"where the step is {step:g}. Add them, or pass --split-gaps to start a new trajectory at each gap."
            )
    for frames in _stretches(single):
        if (drift := _drift(times[frames])).max() > slack:
            raise uneven(frames[int(drift.argmax())])
    return _stretches(single), step


def tidy_step(step: float, times: np.ndarray) -> float:
    """A measured step without the digits that only show how `times` were rounded: 0.1, not 0.100000001."""
    rounded_to_float32 = np.array_equal(times, times.astype(np.float32)) and np.ptp(np.diff(times[:100])) > 0
    return float(f"{step:.6g}" if rounded_to_float32 else f"{step:.9g}")
