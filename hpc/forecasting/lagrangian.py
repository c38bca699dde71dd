"""Lagrangian persistence: every channel is carried along the last velocity, and keeps its last tendency on that path.

It needs no equation, so it serves planes of 3D flows, compressible flows, passive scalars, walls and stretched grids.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from hpc.forecasting.fitted import Carrier, Lagrangian
from hpc.forecasting.grid import Grid


class Paths:
    """The paths that end at the points of a grid. A displacement is (component, *space) in cells, along x, y[, z]."""

    def __init__(self, grid: Grid, dt: float, velocity: list[int], device: torch.device) -> None:
        self._grid, self._velocity = grid, velocity
        axes = range(grid.dims - 1, -1, -1)
        self._points = torch.meshgrid(*(torch.arange(n, device=device) for n in grid.shape), indexing="ij")[::-1]
        #: For each component, the cells that a unit of speed covers in a frame.
        self.cells_per_speed: list[Tensor | float] = [dt / grid.spacing[axis] for axis in axes]
        for component, axis in enumerate(axes):
            if grid.stretched[axis]:
                self.cells_per_speed[component] *= torch.from_numpy(np.exp(-grid.log_spacing(axis))).to(device)

    def displacement(self, frame: Tensor, carrier: Carrier) -> Tensor:
        """How far the flow of (channel, *space) moves in a frame."""
        parts = zip(self._velocity, carrier.centres, carrier.gains, carrier.drift, self.cells_per_speed, strict=True)
        return torch.stack([((frame[c] - centre) * gain + drift) * cells for c, centre, gain, drift, cells in parts])

    def upstream(self, fields: Tensor, displacement: Tensor) -> Tensor:
        """(channel, *space) at each point less its displacement. What enters at an open end is that end's value."""
        places = []
        for component, (points, moved) in enumerate(zip(self._points, displacement, strict=True)):
            dim = -1 - component
            place, size = points - moved, fields.shape[dim]
            if self._grid.periodic[dim]:
                place, fields = place % size, torch.cat([fields, fields.narrow(dim, 0, 1)], dim)
            places.append(place * (2 / max(1, fields.shape[dim] - 1)) - 1)
        where = torch.stack(places, -1).nan_to_num_()[None]
        return grid_sample(fields[None], where, padding_mode="border", align_corners=True)[0]

    def changes(self, history: Tensor, carrier: Carrier, frames: int) -> Iterator[Tensor]:
        """For each lead, (2, channel, *space): what being carried changes in the last frame, and the carried tendency.

        `history` is (time, channel, *space).
        """
        last, displacement = history[-1], self.displacement(history[-1], carrier)
        tendency = last - self.upstream(history[-2], displacement) if len(history) > 1 else torch.zeros_like(last)
        carried = torch.cat([last, tendency])
        for lead in range(1, frames + 1):
            midway = self.upstream(displacement, displacement * (lead / 2))
            terms = self.upstream(carried, midway * lead).unflatten(0, (2, -1))
            terms[0] -= last
            yield terms


def forecast(fitted: Lagrangian, paths: Paths, history: Tensor) -> Tensor:
    """(time, channel, *space) -> (horizon, channel, *space), in the store's units."""
    last = history[-1]
    weights = torch.tensor(fitted.weights).view(-1, 2, len(last), *[1] * (last.ndim - 1)).to(last.device)
    changes = paths.changes(history, fitted.carrier, len(weights))
    return torch.stack([(weight * terms).sum(0).add_(last) for weight, terms in zip(weights, changes, strict=True)])
