"""The solver of `model.prior=true`: Navier-Stokes with a fitted closure, started from the last stored frame.

It runs on twice the stored resolution, interpolated from that frame alone. Dealiasing on the stored grid would discard
the top third of the modes, and the finer grid also regrows the small scales that drain energy from the large ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import SpectralGrid
from hpc.forecasting.fitted import SolverUnits
from hpc.forecasting.grid import spectral_grid

FINER = 2
#: The number of the largest shells whose forcing is fitted.
SHELLS = 4
#: A frame that needs more solver steps than this has blown up.
MAX_STEPS = 200


@dataclass(frozen=True)
class Closure:
    """What the solver takes from the training frames in place of the scales and forces that it cannot see."""

    #: In the grid's lengths squared per unit of time.
    viscosity: float
    #: For each of the largest shells, the share of the solver's change of energy that the data does not show: 0 where
    #: the flow is left to itself, and 1 where something keeps the energy steady.
    forcing_gains: tuple[float, ...] = (0.0,) * SHELLS


class Solver:
    """Follows one flow from round to round, and keeps the small scales that it has grown in between."""

    def __init__(
        self, spacing: Sequence[float], dt: float, closure: Closure, units: SolverUnits, velocity: Sequence[int]
    ) -> None:
        """`velocity` lists the channels of the components along x, y[, z]."""
        self._spacing = tuple(step / FINER for step in spacing)
        self._dt, self._closure, self._units, self._velocity = dt, closure, units, velocity
        self._modes: Tensor | float = 0.0
        self._sampled: Tensor | float = 0.0

    def forecast(self, history: Tensor, frames: int, between_frames: Callable[[], None] = lambda: None) -> Tensor:
        """(time, channel, *space) -> (frames, channel, *space) after dt, 2·dt, ..., in the store's units."""
        units, frame = self._units, history[-1]
        solved = self.solve(solver_velocity(frame, units, self._velocity), frames, between_frames)
        result = frame.repeat(frames, *[1] * frame.ndim)
        for channel in (channel for channel, is_solved in enumerate(units.solved) if is_solved):
            if channel in self._velocity:
                index = self._velocity.index(channel)
                result[:, channel] = solved[:, index] / units.gains[index] + units.centres[index]
            else:
                result[:, channel] = solved[:, -1] * units.densities[channel] + frame[channel].mean()
        return result

    def solve(self, velocity: Tensor, frames: int, between_frames: Callable[[], None] = lambda: None) -> Tensor:
        """(component, *space) -> (frames, component + 1, *space): the velocity and then p, in the solver's units.

        The state is first moved by whatever `velocity` differs from the last frame that was given out.
        """
        box = spectral_grid(tuple(FINER * n for n in velocity.shape[1:]), self._spacing, velocity.device)
        equation, drift = NavierStokes(box, self._closure.viscosity), self._units.drift
        stored = (slice(None), *[slice(None, None, FINER)] * len(velocity))
        modes, found = box.project(_interpolated(velocity - self._sampled, box)) + self._modes, []
        for _ in range(frames):
            between_frames()
            before, modes = modes, equation.advance(modes, self._dt, MAX_STEPS)
            if any(self._closure.forcing_gains):
                lost = amplitude_lost(box, before, modes)
                restored = [shell * gain for shell, gain in zip(lost, self._closure.forcing_gains, strict=True)]
                modes = box.rescale(modes, torch.stack(restored).exp())
            if any(drift):
                phase = torch.stack([k * (speed * self._dt) for k, speed in zip(box.k, drift, strict=True)]).sum(0)
                modes = modes * torch.exp(-1j * phase)
            found.append(equation.fields(modes)[stored].clone())
        self._modes, self._sampled = modes, found[-1][:-1]
        return torch.stack(found)


def solver_velocity(frames: Tensor, units: SolverUnits, velocity: Sequence[int]) -> Tensor:
    """(..., channel, *space) in the store's units -> (..., component, *space) in the solver's."""
    dim = -len(velocity) - 1
    parts = zip(velocity, units.centres, units.gains, strict=True)
    return torch.stack([(frames.select(dim, channel) - centre) * gain for channel, centre, gain in parts], dim)


def amplitude_lost(box: SpectralGrid, before: Tensor, after: Tensor) -> Tensor:
    """The logarithm of the factor by which the amplitude fell, in each of the largest shells. An empty one gives 0."""
    first, last = box.shell_energy(before), box.shell_energy(after)
    floor = 1e-6 * first.sum() + 1e-30
    return ((first + floor) / (last + floor))[1 : SHELLS + 1].log() / 2


def _interpolated(velocity: Tensor, fine: SpectralGrid) -> Tensor:
    """The field's Fourier coefficients in the finer box. Nyquist modes have no sign, and are left out."""
    *halves, last = ((n + 1) // 2 for n in velocity.shape[1:])
    wavenumbers = [torch.arange(1 - half, half, device=velocity.device) for half in halves]
    shared = (slice(None), *torch.meshgrid(*wavenumbers, indexing="ij"), slice(last))
    coarse = torch.fft.rfftn(velocity, dim=fine.dims, norm="forward")
    modes = coarse.new_zeros(fine.k.shape)
    modes[shared] = coarse[shared]
    return modes
