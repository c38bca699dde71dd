"""The coarse-solver prior: unforced Navier-Stokes on the stored grid, started from the last frame."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import Box

#: A frame that needs more solver steps than this has blown up, or has the wrong time step or spacing.
_MAX_STEPS = 200


@lru_cache(maxsize=4)
def box_of(shape: tuple[int, ...], spacing: tuple[float, ...], device: torch.device) -> Box:
    return Box(shape, spacing, device=device)


def solve(velocity: Tensor, spacing: Sequence[float], viscosity: float, dt: float, frames: int) -> Tensor:
    """(3, z, y, x) -> (frames, 4, z, y, x): u, v, w and p after dt, 2·dt, ..., in physical units."""
    box = box_of(tuple(velocity.shape[1:]), tuple(spacing), velocity.device)
    solver = NavierStokes(box, viscosity)
    modes, found = box.project(box.forward(velocity)) * box.resolved, []
    for _ in range(frames):
        modes = solver.advance(modes, dt, _MAX_STEPS)
        found.append(solver.fields(modes))
    return torch.stack(found)


def fit_viscosity(windows: Sequence[Tensor], spacing: Sequence[float], dt: float) -> tuple[float, float]:
    """The effective viscosity that best forecasts velocity windows, each (1 + frames, 3, z, y, x).

    Also gives the solver's mean squared error relative to persistence's. Candidates span 3 decades around u'·Δx/30.
    """
    scale = windows[0].std().item() * max(spacing)
    persistence = sum((window[1:] - window[0]).square().mean().item() for window in windows)

    def error(viscosity: float) -> float:
        forecasts = (solve(window[0], spacing, viscosity, dt, len(window) - 1)[:, :3] for window in windows)
        total = sum((f - window[1:]).square().mean() for f, window in zip(forecasts, windows, strict=True))
        return torch.as_tensor(total).nan_to_num(torch.inf).item()

    _, coarse = min((error(value), value) for value in (scale * 4.0**-power for power in range(1, 6)))
    best, viscosity = min((error(value), value) for value in (coarse * 2 ** (power / 2) for power in range(-2, 3)))
    return viscosity, best / persistence if persistence else torch.inf
