"""The exact symmetries of Navier-Stokes that a grid keeps: exchanges of like axes, reflections and periodic shifts."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Symmetries:
    def __init__(
        self, space: Sequence[int], spacing: Sequence[float], periodic: Sequence[bool], velocity: list[int]
    ) -> None:
        """`velocity` indexes the channels u, v and w."""

        def alike(a: int, b: int) -> bool:
            return (
                space[a] == space[b]
                and periodic[a] == periodic[b]
                and math.isclose(spacing[a], spacing[b], rel_tol=1e-4)
            )

        self.orders = [order for order in itertools.permutations(range(3)) if all(map(alike, order, range(3)))]
        self._shifts = [n if wraps else 1 for n, wraps in zip(space, periodic, strict=True)]
        self._along = velocity[::-1]  # the channel that points along each of z, y, x

    def draw(self, generator: np.random.Generator) -> list[int]:
        """A symmetry as nine integers: the order of the axes, whether each is reflected, and its shift."""
        order = self.orders[generator.integers(len(self.orders))]
        return [*order, *generator.integers(2, size=3).tolist(), *generator.integers(self._shifts).tolist()]

    def apply(self, fields: Tensor, symmetry: Sequence[int]) -> Tensor:
        """Maps (time, channel, z, y, x), moving and negating the velocity components with their axes."""
        order, flips, shifts = symmetry[:3], symmetry[3:6], symmetry[6:]
        channels, signs = list(range(fields.shape[1])), [1.0] * fields.shape[1]
        for axis, channel in enumerate(self._along):
            channels[channel], signs[channel] = self._along[order[axis]], 1.0 - 2 * flips[axis]
        moved = fields[:, channels].permute(0, 1, *(2 + axis for axis in order))
        moved = moved.flip([2 + axis for axis in range(3) if flips[axis]]).roll(list(shifts), (2, 3, 4))
        return moved.mul_(torch.tensor(signs, device=fields.device).view(-1, 1, 1, 1))

    def shared_statistics(self, mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Statistics under which standardising commutes with every symmetry: no mean flow, and one velocity scale."""
        mean, std = mean.copy(), std.copy()
        std[self._along] = np.sqrt(np.mean(mean[self._along] ** 2 + std[self._along] ** 2))
        mean[self._along] = 0
        return mean, std
