"""Measures what files often leave unsaid: which array axis is x, and which axes wrap."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

_BLOCK = 64


def _repeats(layers: Sequence[np.ndarray]) -> tuple[int | None, bool]:
    """Whether one axis wraps, from the jump across its boundary against the jumps just inside.

    `layers` holds the values at indices 0, 1, n/2, n-2 and n-1, each (sample, ...). The result is how many trailing
    layers repeat the first (0 or 1; None if the axis does not wrap), and whether the data could tell.
    """
    first, second, middle, penultimate, last = (np.asarray(layer, np.float64) for layer in layers)

    def jump(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.mean((a - b) ** 2))

    inside = max(jump(first, second), jump(penultimate, last))
    far = max(jump(first, middle), 2 * float(first.var(axis=tuple(range(1, first.ndim))).mean()))
    if not 0 < inside < 0.5 * far:  # neighbours are no more alike than strangers, or nothing varies
        return None, False
    across = jump(first, last)
    return (1 if across < 1e-6 * inside else 0 if across < 2 * inside else None), True


def measure_periods(fields: Sequence[np.ndarray], shape: Sequence[int]) -> tuple[list[int | None], list[bool]]:
    """For each axis of fields on a grid: its period in points or None, and whether the data could tell."""
    found: list[int | None] = []
    certain = []
    for axis, n in enumerate(shape):
        repeats, sure = None, False
        if n >= 8:
            picks = [(slice(None),) * axis + (index,) for index in (0, 1, n // 2, n - 2, n - 1)]
            repeats, sure = _repeats([np.stack([field[pick] for field in fields]) for pick in picks])
        found.append(None if repeats is None else n - repeats)
        certain.append(sure)
    return found, certain


def candidate_spacings(shape: Sequence[int], wraps: Sequence[int | None]) -> list[list[float]]:
    """The two grids that turbulence cubes come on: cubic cells with 2π along the longest axis, or 2π along each."""
    cells = [period or n for n, period in zip(shape, wraps, strict=True)]
    return [[2 * math.pi / max(cells)] * len(shape), [2 * math.pi / n for n in cells]]


def measure_axes(
    velocities: Sequence[Sequence[np.ndarray]], spacings: Sequence[Sequence[float]], fixed: str | None = None
) -> tuple[str | None, list[float], float]:
    """The names of the array axes, such as "zyx", under which (u, v, w) has the least large-scale divergence.

    Also gives the best of `spacings`, and the divergence relative to its terms. The names are None if no order is
    clearly best; `fixed` is the only order tried, if given.
    """
    shape = velocities[0][0].shape
    if min(shape) < 8:
        return fixed, list(spacings[0]), math.nan
    centre = tuple(slice(max(0, (n - _BLOCK) // 2), (n + _BLOCK) // 2) for n in shape)
    radius = min(4, min(shape) // 2 - 3)
    interior = (slice(radius + 1, -radius - 1),) * 3

    def gradient(component: np.ndarray) -> np.ndarray:
        smooth = gaussian_filter(np.asarray(component[centre], np.float64), radius / 2, radius=radius)
        return np.stack([slope[interior].ravel() for slope in np.gradient(smooth)])

    slopes = np.concatenate([np.stack([gradient(u) for u in velocity]) for velocity in velocities], -1)

    def residual(order: str, spacing: Sequence[float]) -> float:
        terms = np.stack([slopes["xyz".index(name), axis] / spacing[axis] for axis, name in enumerate(order)])
        size = np.square(terms).sum()
        return math.sqrt(np.square(terms.sum(0)).sum() / size) if size > 0 else math.inf

    orders = [fixed] if fixed else map("".join, itertools.permutations("zyx"))
    ranked = sorted(min((residual(order, h), i, order) for i, h in enumerate(spacings)) for order in orders)
    best, spacing, order = ranked[0]
    if fixed or (best < 0.5 and 2 * best + 0.02 < ranked[1][0]):
        return order, list(spacings[spacing]), best
    return None, list(spacings[0]), best


def describe_periods(names: str, found: Sequence[int | None], certain: Sequence[bool], shape: Sequence[int]) -> str:
    def verdict(period: int | None, sure: bool, n: int) -> str:
        if period is None:
            return "does not wrap" if sure else "cannot be told, so is taken not to wrap"
        return "wraps" if period == n else "ends with a copy of its first layer, and wraps if that is cropped"

    verdicts = "; ".join(map("{} {}".format, names, map(verdict, found, certain, shape)))
    return f"Measured at the boundaries: {verdicts}. --periodic overrides this."
