"""A prior is a forecast that needs no network. The network is given it, and learns to correct it."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from datastore import InputError
from hpc.forecasting import lagrangian
from hpc.forecasting.assimilation import AssimilatingSolver
from hpc.forecasting.fitted import Assimilation, Lagrangian
from hpc.forecasting.grid import Grid


class Prior(Protocol):
    """Follows one flow from round to round, and may keep a state in between."""

    def forecast(self, history: Tensor, frames: int, between_frames: Callable[[], None] = ...) -> Tensor:
        """(time, channel, *space) -> (frames, channel, *space), in the store's units and without missing values."""


class ChosenPrior:
    """Each channel's best: the assimilating solver, Lagrangian persistence, or the last frame."""

    def __init__(
        self,
        paths: Lagrangian | None,
        solver: Assimilation | None,
        *,
        grid: Grid,
        dt: float,
        velocity: list[int],
        device: torch.device,
    ) -> None:
        if solver and any(grid.stretched):
            raise InputError("this model corrects a spectral solver, so it needs an evenly spaced grid")
        self._lagrangian = (paths, lagrangian.Paths(grid, dt, velocity, device)) if paths else None
        self._solver = AssimilatingSolver(solver, grid, dt, device) if solver else None
        self._solved = solver.channels if solver else []

    def forecast(self, history: Tensor, frames: int, between_frames: Callable[[], None] = lambda: None) -> Tensor:
        """See `Prior`. `frames` is the horizon that was fitted."""
        solved = self._solver.forecast(history, frames, between_frames) if self._solver else None
        if self._lagrangian is None:
            assert solved is not None
            return solved
        result = lagrangian.forecast(*self._lagrangian, history)
        if solved is not None:
            for channel in self._solved:
                result[:, channel] = solved[:, channel]
        return result
