"""Rotations, reflections and periodic shifts of fields, with each vector and tensor turned along with the grid."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datastore.format.metadata import Axis, Channel, axis_names
from hpc.forecasting.fitted import Orientation, Symmetries

#: Spacings that agree to within this share count as equal.
_ALIKE = 1e-3


def grid_orientations(axes: Sequence[Axis], channels: Sequence[Channel]) -> list[Orientation]:
    """Those that map the grid, with its walls, onto itself, and each channel onto one that is there.

    The identity comes first.
    """
    found = []
    for order in itertools.permutations(range(len(axes))):
        for flips in itertools.product((False, True), repeat=len(axes)):
            orientation = Orientation(order=order, flips=flips)
            fits = all(_takes_the_place_of(axes[old], axes[new], flips[new]) for new, old in enumerate(order))
            if fits and channel_map(orientation, channels) is not None:
                found.append(orientation)
    return found


def _takes_the_place_of(old: Axis, new: Axis, flipped: bool) -> bool:
    if (old.size, old.periodic, old.stretched) != (new.size, new.periodic, new.stretched):
        return False
    if (old.walls[::-1] if flipped else old.walls) != new.walls:
        return False
    if not new.stretched:
        same_direction = (old.points[-1] < old.points[0]) == (new.points[-1] < new.points[0])
        return same_direction and abs(old.spacing / new.spacing - 1) < _ALIKE
    steps = np.diff(old.points)
    return np.allclose(steps[::-1] if flipped else steps, np.diff(new.points), rtol=0, atol=10 * _ALIKE * new.spacing)


def channel_map(orientation: Orientation, channels: Sequence[Channel]) -> tuple[list[int], list[float]] | None:
    """For each channel, the one that it comes from and its sign. None if that one is missing.

    A component moves and changes sign with its axis. That of an axial vector changes sign once more under a reflection.
    """
    names = axis_names(len(orientation.order))
    origin = {"z": "z"} | {names[new]: names[old] for new, old in enumerate(orientation.order)}
    flipped = {name for name, flip in zip(names, orientation.flips, strict=True) if flip}
    exchanges = sum(a > b for a, b in itertools.combinations(orientation.order, 2))
    positions = {(channel.group or channel.name, channel.axis): index for index, channel in enumerate(channels)}
    sources, signs = [], []
    for index, channel in enumerate(channels):
        group, axis = channel.group or channel.name, "".join(origin[letter] for letter in channel.axis)
        # A symmetric tensor may be stored with only one of xy and yx.
        source = positions.get((group, axis), positions.get((group, axis[::-1]))) if axis else index
        if source is None:
            return None
        reversals = sum(letter in flipped for letter in channel.axis)
        if channel.role == "axial":
            reversals += exchanges + len(flipped)
        sources.append(source)
        signs.append((-1.0) ** reversals)
    return sources, signs


def turned(fields: Tensor, orientation: Orientation) -> Tensor:
    """(..., *space) with its space axes exchanged and reversed. No value changes."""
    first = fields.ndim - len(orientation.order)
    moved = fields.permute(*range(first), *(first + axis for axis in orientation.order))
    return moved.flip([first + axis for axis, flip in enumerate(orientation.flips) if flip])


@dataclass(frozen=True)
class Move:
    """One symmetry: an orientation, and then a shift along each axis, in cells."""

    orientation: Orientation
    shifts: tuple[int, ...]

    def scalars(self, fields: Tensor) -> Tensor:
        """Moves (..., *space) whose values do not depend on the orientation."""
        return turned(fields, self.orientation).roll(self.shifts, tuple(range(-len(self.shifts), 0)))

    def conditions(self, fields: Tensor, stretched: Sequence[int]) -> Tensor:
        """Moves (condition, *space), whose last ones are the spacings along the `stretched` axes, and go with those."""
        first = len(fields) - len(stretched)
        spacings = [fields[first + stretched.index(self.orientation.order[axis])][None] for axis in stretched]
        return self.scalars(torch.cat([fields[:first], *spacings]))


class Augmenter:
    """Draws symmetries, and applies them to fields that are standardised by `mean` and `std`, each (channel,)."""

    def __init__(
        self,
        symmetries: Symmetries,
        channels: Sequence[Channel],
        statistics: tuple[np.ndarray, np.ndarray],
        device: torch.device,
    ) -> None:
        self._shifts = symmetries.shifts
        self._orders = sorted({orientation.order for orientation in symmetries.orientations})
        mean, std = (np.ravel(values).astype(np.float64) for values in statistics)
        # What a symmetry moves and negates is size × standardised + offset.
        size, offset = std * symmetries.units, (mean - symmetries.centres) * symmetries.units
        shape = (-1, *[1] * len(self._shifts))
        self._maps: dict[Orientation, tuple[Tensor, Tensor, Tensor]] = {}
        for orientation in symmetries.orientations:
            mapped = channel_map(orientation, channels)
            assert mapped is not None
            sources, signs = mapped
            factors, terms = signs * size[sources] / size, (signs * offset[sources] - offset) / size
            self._maps[orientation] = (
                torch.tensor(sources).to(device),
                torch.from_numpy(factors).view(shape).to(device, torch.float32),
                torch.from_numpy(terms).view(shape).to(device, torch.float32),
            )

    def draw(self, random: np.random.Generator, space: Sequence[int]) -> Move:
        """One of the symmetries of fields shaped `space`, each as likely as any other."""
        while True:
            order = self._orders[random.integers(len(self._orders))]
            orientation = Orientation(order=order, flips=random.integers(2, size=len(order)).astype(bool).tolist())
            if orientation in self._maps:
                break
        lengths = [size if shifts else 1 for size, shifts in zip(space, self._shifts, strict=True)]
        return Move(orientation, tuple(random.integers(lengths).tolist()))

    def apply(self, fields: Tensor, move: Move) -> Tensor:
        """Maps standardised (..., channel, *space)."""
        sources, factors, terms = self._maps[move.orientation]
        moved = move.scalars(fields.index_select(-len(move.shifts) - 1, sources))
        return moved.mul_(factors).add_(terms)
