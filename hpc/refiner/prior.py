"""The solver prior: unforced Navier-Stokes, started from the last stored frame.

It runs on twice the stored resolution, interpolated from that frame alone. Dealiasing on the stored grid would discard
the top third of the modes, and the finer grid also regrows the small scales that drain energy from the large ones.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import Box

FINER = 2
#: A frame that needs more solver steps than this has blown up, or has the wrong time step or spacing.
_MAX_STEPS = 200


@lru_cache(maxsize=4)
def box_of(shape: tuple[int, ...], spacing: tuple[float, ...], device: torch.device) -> Box:
    return Box(shape, spacing, device=device)


def _interpolated(velocity: Tensor, fine: Box) -> Tensor:
    """The field's Fourier coefficients in the finer box. Nyquist modes have no sign, and are left out."""
    z, y, x = ((n + 1) // 2 for n in velocity.shape[1:])
    shared = (slice(None), torch.arange(1 - z, z)[:, None], torch.arange(1 - y, y), slice(x))
    coarse = torch.fft.rfftn(velocity, dim=fine.dims, norm="forward")
    modes = coarse.new_zeros(fine.k.shape)
    modes[shared] = coarse[shared]
    return modes


def solve(velocity: Tensor, spacing: Sequence[float], viscosity: float, dt: float, frames: int) -> Tensor:
    """(3, z, y, x) -> (frames, 4, z, y, x): u, v, w and p after dt, 2·dt, ..., in physical units."""
    box = box_of(tuple(FINER * n for n in velocity.shape[1:]), tuple(h / FINER for h in spacing), velocity.device)
    solver = NavierStokes(box, viscosity)
    modes, found = box.project(_interpolated(velocity, box)), []
    for _ in range(frames):
        modes = solver.advance(modes, dt, _MAX_STEPS)
        found.append(solver.fields(modes)[:, ::FINER, ::FINER, ::FINER].clone())
    return torch.stack(found)


def fit_viscosity(windows: Sequence[Tensor], spacing: Sequence[float], dt: float) -> tuple[float, float]:
    """The effective viscosity that best forecasts velocity windows, each (1 + frames, 3, z, y, x).

    It walks by factors of two from u'·Δx/32. Also gives the solver's squared error relative to persistence's.
    """
    start = windows[0].std().item() * max(spacing) / 32
    persistence = sum((window[1:] - window[0]).square().mean().item() for window in windows)

    @lru_cache
    def error(power: int) -> float:
        forecasts = (solve(window[0], spacing, start * 2**power, dt, len(window) - 1)[:, :3] for window in windows)
        total = sum((f - window[1:]).square().mean() for f, window in zip(forecasts, windows, strict=True))
        return torch.as_tensor(total).nan_to_num(torch.inf).item()

    power = 0
    while abs(power) < 6 and (better := min((power, power - 1, power + 1), key=error)) != power:
        power = better
    return start * 2**power, error(power) / persistence if persistence else torch.inf
