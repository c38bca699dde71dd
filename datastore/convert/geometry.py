"""Measures what files often leave unsaid: which array axis is x, which axes wrap, and where the walls are."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.source import Region, Source
from datastore.format.metadata import axis_names, grouped

#: Only a block of this side is measured, so the cost does not grow with the grid.
_BLOCK = 64
_SHORTEST_AXIS = 8
_MOST_CHANNELS = 8
#: Next to a no-slip wall the speed grows with the distance, so half a cell out it is 1/3 of that a cell further.
_SLOWING = 0.6


class Boundary(NamedTuple):
    """What the values show about the two ends of one axis."""

    #: After how many points the axis repeats; None if it does not, or if the data cannot tell.
    period: int | None = None
    walls: tuple[bool, bool] = (False, False)
    certain: bool = False


def _middle(n: int, length: int) -> slice:
    return slice(max(0, (n - length) // 2), min(n, (n + length) // 2), 1)


def _power(values: np.ndarray) -> float:
    return float(np.mean(np.square(values)))


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The strength of the correlation between two layers' departures from their means, from 0 to 1."""
    a, b = (layer - layer.mean(-1, keepdims=True) for layer in (a, b))
    scale = math.sqrt(_power(a) * _power(b))
    return abs(float(np.mean(a * b))) / scale if scale else 0.0


def _comes_to_rest(layers: np.ndarray) -> bool:
    """Whether a velocity falls to zero at its first layer, or half a cell before it."""
    first, second, third = (math.sqrt(_power(layer)) for layer in layers[:3])
    if first < 1e-3 * second:
        return True
    # A jet's tail also fades outwards, but it is faint by then, and it fades at a steady rate.
    strong = second > 0.01 * math.sqrt(_power(layers))
    return strong and first < _SLOWING * second and first * third < 0.9 * second**2


def _boundary(layers: np.ndarray, n: int, is_velocity: bool) -> Boundary:
    """Compares the step across the ends of an axis of `n` points with the steps beside it.

    `layers` is (layer, frame, channel, point), and holds the first three layers, the middle one and the last three.
    """
    layers = layers[..., np.isfinite(layers).all((0, 1, 2))]
    if not layers.size:
        return Boundary()
    if not is_velocity:  # channels in large units must not drown the others
        spread = layers.std((0, 1, 3), keepdims=True)
        layers /= np.where(spread > 0, spread, 1)
    first, second, penultimate, last = layers[[0, 1, -2, -1]]
    inside = max(_power(first - second), _power(penultimate - last))
    if is_velocity:
        walls = (_comes_to_rest(layers), _comes_to_rest(layers[::-1]))
        # A periodic flow may be at rest on the boundary too, but then it passes through zero without a kink.
        kink = max(_power(last - 2 * first + second), _power(penultimate - 2 * last + first))
        if any(walls) and kink > 0.25 * inside:
            return Boundary(None, walls, certain=True)
    far = max(
        _power(first - layers[len(layers) // 2]), 2 * float(first.var(-1).mean()), 2 * float(layers.var(0).mean())
    )
    if not 0 < inside < 0.5 * far:  # neighbours are no more alike than strangers, or nothing varies
        return Boundary()
    across = _power(first - last)
    if across < 1e-6 * inside:
        return Boundary(n - 1, certain=True)
    # A symmetric mean profile makes the two ends alike, but only in a periodic flow do their eddies match.
    related = _correlation(first, last) > min(_correlation(first, second), _correlation(penultimate, last)) - 0.5
    return Boundary(n if across < 2 * inside and related else None, certain=True)


def measure_boundaries(read: Callable[[Region], np.ndarray], shape: Sequence[int], is_velocity: bool) -> list[Boundary]:
    """Each axis's ends. `read` gives some frames in a region, as (frame, channel, *region), with NaN where missing."""
    found = []
    for axis, n in enumerate(shape):
        if n < _SHORTEST_AXIS:
            found.append(Boundary())
            continue
        width = _BLOCK if len(shape) == 3 else _BLOCK**2
        values = read(tuple(_middle(m, n if other == axis else width) for other, m in enumerate(shape)))
        layers = np.moveaxis(values, 2 + axis, 0)[[0, 1, 2, n // 2, n - 3, n - 2, n - 1]].astype(np.float64)
        found.append(_boundary(layers.reshape(*layers.shape[:3], -1), n, is_velocity) if layers.size else Boundary())
    return found


def sample_frames(frames: int) -> list[int]:
    """The frames worth measuring. The first is left out where there are more, since it may be an artificial start."""
    return sorted({frames // 3, 2 * frames // 3, frames - 1})


def candidate_spacings(shape: Sequence[int], wraps: Sequence[int | None]) -> list[list[float]]:
    """The two grids that turbulence cubes come on: cubic cells with 2π along the longest axis, or 2π along each."""
    cells = [period or n for n, period in zip(shape, wraps, strict=True)]
    return [[2 * math.pi / max(cells)] * len(shape), [2 * math.pi / n for n in cells]]


def measure_axes(
    read: Callable[[Region], np.ndarray], shape: Sequence[int], spacings: Sequence[Sequence[float]], fixed: str | None
) -> tuple[str | None, list[float], float]:
    """The names of the array axes, such as "zyx", under which (u, v, w) has the least large-scale divergence.

    `read` gives some frames of the velocity in a region, as (frame, 3, *region). Also gives the best of `spacings`,
    and the divergence relative to its terms. The names are None if no order is clearly best; `fixed` is the only order
    tried, if given.
    """
    from scipy.ndimage import gaussian_filter

    velocities = read(tuple(_middle(n, _BLOCK) for n in shape))
    if min(shape) < _SHORTEST_AXIS or not len(velocities):
        return fixed, list(spacings[0]), math.nan
    radius = min(4, min(shape) // 2 - 3)
    interior = (slice(radius + 1, -radius - 1),) * 3

    def gradient(component: np.ndarray) -> np.ndarray:
        smooth = gaussian_filter(
            np.where(np.isfinite(component), component, np.nan).astype(np.float64), radius / 2, radius=radius
        )
        return np.stack([slope[interior].ravel() for slope in np.gradient(smooth)])

    slopes = np.concatenate([np.stack([gradient(u) for u in velocity]) for velocity in velocities], -1)
    slopes = slopes[..., np.isfinite(slopes).all((0, 1))]

    def residual(order: str, spacing: Sequence[float]) -> float:
        terms = np.stack([slopes["xyz".index(name), axis] / spacing[axis] for axis, name in enumerate(order)])
        size = np.square(terms).sum()
        return math.sqrt(np.square(terms.sum(0)).sum() / size) if size > 0 else math.inf

    orders = [fixed] if fixed else map("".join, itertools.permutations("zyx"))
    ranked = sorted(min((residual(order, h), i, order) for i, h in enumerate(spacings)) for order in orders)
    best, spacing, order = ranked[0]
    # Unrelated terms give about 1. The winner must halve that, and halve the runner-up by more than rounding.
    if fixed or (best < 0.5 and 2 * best + 0.02 < ranked[1][0]):
        return order, list(spacings[spacing]), best
    return None, list(spacings[0]), best


def describe_boundaries(names: Sequence[str], found: Sequence[Boundary], shape: Sequence[int]) -> str:
    """What was measured, as a note for the user."""

    def verdict(boundary: Boundary, n: int) -> str:
        if any(boundary.walls):
            return "lies between walls" if all(boundary.walls) else "has a wall at one end"
        if boundary.period is None:
            return "does not wrap" if boundary.certain else "cannot be told, so is taken not to wrap"
        return "wraps" if boundary.period == n else "ends with a copy of its first layer, and wraps if that is cropped"

    verdicts = "; ".join(map("{} {}".format, names, map(verdict, found, shape)))
    return f"Measured at the boundaries: {verdicts}. --periodic overrides this."


def measure_source(source: Source, quiet: bool) -> None:
    """Measures the boundaries, on the velocity if there is one, into the layout. Adds a note unless `quiet`."""
    layout = source.layout
    velocity = sorted(grouped(layout.describe_channels(), "vector").get("velocity", {}).values())
    channels = velocity or list(range(len(layout.channels)))[:_MOST_CHANNELS]
    chosen = np.array(sample_frames(layout.frames))

    def read(region: Region) -> np.ndarray:
        out = np.empty((len(chosen), len(channels), *(cut.stop - cut.start for cut in region)), np.float32)
        for row in range(len(chosen)):
            # A frame that cannot be read tells nothing here. It is reported later, if it is wanted.
            try:
                with np.errstate(over="ignore"):
                    source.read(chosen[row : row + 1], channels, region, out[row : row + 1])
            except InputError:
                out[row] = np.nan
        return out[np.isfinite(out).reshape(len(out), -1).any(1)]

    found = measure_boundaries(read, layout.space, bool(velocity))
    layout.periods, layout.walls = [each.period for each in found], [each.walls for each in found]
    if not quiet:
        layout.notes.append(describe_boundaries(axis_names(len(found)), found, layout.space))
