"""The solver prior: Navier-Stokes with a fitted closure, started from the last stored frame.

It runs on twice the stored resolution, interpolated from that frame alone. Dealiasing on the stored grid would discard
the top third of the modes, and the finer grid also regrows the small scales that drain energy from the large ones.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import SpectralGrid

FINER = 2
#: A frame that needs more solver steps than this has blown up, or has the wrong time step or spacing.
_MAX_STEPS = 200
SHELLS = 4


class Closure(NamedTuple):
    """What the solver takes from the training frames in place of the scales and forces that it cannot see."""

    viscosity: float
    #: For each of the largest shells, the share of the solver's change of energy that the data does not show: 0 where
    #: the flow is left to itself, and 1 where something keeps the energy steady.
    upkeep: tuple[float, ...] = (0.0,) * SHELLS


@lru_cache(maxsize=4)
def box_of(shape: tuple[int, ...], spacing: tuple[float, ...], device: torch.device) -> SpectralGrid:
    return SpectralGrid(shape, spacing, device=device)


def _interpolated(velocity: Tensor, fine: SpectralGrid) -> Tensor:
    """The field's Fourier coefficients in the finer box. Nyquist modes have no sign, and are left out."""
    z, y, x = ((n + 1) // 2 for n in velocity.shape[1:])
    shared = (slice(None), torch.arange(1 - z, z)[:, None], torch.arange(1 - y, y), slice(x))
    coarse = torch.fft.rfftn(velocity, dim=fine.dims, norm="forward")
    modes = coarse.new_zeros(fine.k.shape)
    modes[shared] = coarse[shared]
    return modes


class Solver:
    """Follows one flow from round to round, and keeps the small scales that it has grown in between."""

    def __init__(self, spacing: Sequence[float], dt: float, closure: Closure) -> None:
        self._spacing, self._dt, self._closure = tuple(h / FINER for h in spacing), dt, closure
        self._modes: Tensor | float = 0.0
        self._sampled: Tensor | float = 0.0

    def forecast(self, velocity: Tensor, frames: int) -> Tensor:
        """(3, z, y, x) -> (frames, 4, z, y, x): u, v, w and p after dt, 2·dt, ..., in physical units.

        The state is first moved by whatever `velocity` differs from the last frame that was given out.
        """
        box = box_of(tuple(FINER * n for n in velocity.shape[1:]), self._spacing, velocity.device)
        equation, upkeep = NavierStokes(box, self._closure.viscosity), self._closure.upkeep
        modes, found = box.project(_interpolated(velocity - self._sampled, box)) + self._modes, []
        for _ in range(frames):
            before, modes = modes, equation.advance(modes, self._dt, _MAX_STEPS)
            if any(upkeep):
                lost = _loss(box, before, modes)
                modes = box.rescale(modes, (lost * lost.new_tensor(upkeep)).exp())
            found.append(equation.fields(modes)[:, ::FINER, ::FINER, ::FINER].clone())
        self._modes, self._sampled = modes, found[-1][:3]
        return torch.stack(found)


def _loss(box: SpectralGrid, before: Tensor, after: Tensor) -> Tensor:
    """The logarithm of the factor by which the amplitude fell, in each of the largest shells. An empty one gives 0."""
    first, last = box.shell_energy(before), box.shell_energy(after)
    floor = 1e-6 * first.sum() + 1e-30
    return ((first + floor) / (last + floor))[1 : SHELLS + 1].log() / 2


def fit_closure(windows: Sequence[Tensor], spacing: Sequence[float], dt: float) -> tuple[Closure, float]:
    """The closure that best forecasts velocity windows, each (1 + frames, 3, z, y, x).

    The viscosity walks by factors of two from u'·Δx/32. Also gives the solver's squared error over persistence's.
    """
    start = windows[0].std().item() * max(spacing) / 32
    persistence = sum((window[1:] - window[0]).square().mean().item() for window in windows)

    def forecasts(closure: Closure) -> list[Tensor]:
        return [Solver(spacing, dt, closure).forecast(window[0], len(window) - 1)[:, :3] for window in windows]

    @cache
    def error(closure: Closure) -> float:
        total = sum((f - window[1:]).square().mean() for f, window in zip(forecasts(closure), windows, strict=True))
        return torch.as_tensor(total).nan_to_num(torch.inf).item()

    power = 0
    while abs(power) < 6:
        better = min((power, power - 1, power + 1), key=lambda power: error(Closure(start * 2**power)))
        if better == power:
            break
        power = better
    closure = Closure(start * 2**power)
    kept_up = closure._replace(upkeep=_fit_upkeep(windows, forecasts(closure), spacing))
    closure = min(closure, kept_up, key=error)
    return closure, error(closure) / persistence if persistence else torch.inf


def _fit_upkeep(windows: Sequence[Tensor], forecasts: Sequence[Tensor], spacing: Sequence[float]) -> tuple[float, ...]:
    """Least squares: the gain that each shell of a forecast lacks, against what the solver took from that shell."""
    box = box_of(tuple(windows[0].shape[2:]), tuple(spacing), windows[0].device)
    lost, lacking = [], []
    for window, forecast in zip(windows, forecasts, strict=True):
        first, truth, solved = box.project(box.forward(torch.stack([window[0], window[-1], forecast[-1]])))
        lost.append(_loss(box, first, solved))
        lacking.append(_loss(box, truth, solved))
    x, y = torch.stack(lost), torch.stack(lacking)
    slope = (x * y).sum(0) / (x.square().sum(0) + 1e-8)
    return tuple(slope.nan_to_num(0).clamp(0, 1).tolist())
