"""The assimilating solver: Navier-Stokes on twice the stored resolution, corrected by each frame of the history.

One frame says little about the scales between its points, but several in a row do. So the solver starts at the first
frame, and at each later one it adds the interpolated difference between that frame and its own state.

Its unit of length is the longest side of a stored cell, and its unit of time is a frame.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from datastore.physics.navier_stokes import LargeEddies
from hpc.forecasting.fitted import Assimilation
from hpc.forecasting.grid import Grid
from hpc.forecasting.interpolation import interpolator
from hpc.forecasting.prior import MAX_STEPS

#: Iterations that fill the cells beyond an open axis, for a whole frame and for a correction.
_FIRST_ITERATIONS, _LATER_ITERATIONS = 80, 20
#: What the corrections had in common in this many shells is taken for a force. This share of it goes on acting, and
#: it fades by this factor with each frame.
_FORCED_SHELLS, _FORCE_SHARE, _FORCE_MEMORY = 2, 0.9, 0.95
#: A steady flow gets its lost energy back at the large scales, which change by at most this factor a frame.
_MOST_GAIN = 1.1
#: The half-width, in cells, of the filter that finds the part of a pressure which the solver cannot know.
_SMOOTHING = 2


class AssimilatingSolver:
    """Follows one flow from round to round. A round after the first corrects its state by the last frame alone."""

    def __init__(self, fitted: Assimilation, grid: Grid, dt: float, device: torch.device) -> None:
        self._fitted, self._grid = fitted, grid
        length, self._vorticity = max(grid.spacing), len(fitted.observed) == 1
        self._unit_of_speed = length / dt
        spacing = tuple(round(step / length, 6) for step in grid.spacing)
        self._interpolator = interpolator(grid.shape, grid.periodic, spacing, self._vorticity, device)
        self._gains = [gain * dt / (1 if self._vorticity else length) for gain in fitted.carrier.gains]
        self._equation = LargeEddies(
            self._interpolator.box,
            viscosity=fitted.viscosity * dt / length**2,
            damping=fitted.damping * dt / length,
            drift=[speed * dt / length for speed in fitted.carrier.drift],
        )
        self._modes: Tensor | None = None
        self._force: Tensor | float = 0.0
        #: For a steady flow: the energy that is kept, and the largest shells, which hold half of it.
        self._kept: tuple[Tensor, Tensor] | None = None

    def forecast(self, history: Tensor, frames: int, between_frames: Callable[[], None] = lambda: None) -> Tensor:
        """(time, channel, *space) -> (frames, channel, *space) in the store's units. Unsolved channels persist."""
        return self.frames(self.solve(history, frames, between_frames), history[-1])

    def frames(self, solved: Tensor, last: Tensor) -> Tensor:
        """What `solve` gave, as the frames that follow the `last` one of its history."""
        fitted, result = self._fitted, last.repeat(len(solved), *[1] * last.ndim)
        for channel in fitted.channels:
            if channel in fitted.observed:
                index = fitted.observed.index(channel)
                result[:, channel] = solved[:, index] / self._gains[index] + fitted.carrier.centres[index]
            else:
                factor = fitted.densities[channel] * self._unit_of_speed**2
                result[:, channel] = factor * solved[:, -1] + smoothed(last[channel], self._grid)
        return result

    def observations(self, frames: Tensor) -> Tensor:
        """(time, channel, *space) in the store's units -> (time, observed, *space) in the solver's."""
        parts = zip(self._fitted.observed, self._fitted.carrier.centres, self._gains, strict=True)
        return torch.stack([(frames[:, channel] - centre) * gain for channel, centre, gain in parts], 1)

    def solve(self, history: Tensor, frames: int, between_frames: Callable[[], None] = lambda: None) -> Tensor:
        """(frames, observed + 1, *space) in the solver's units: what is observed, and then a pressure.

        The pressure lacks the smooth part that it had at the start. Beyond an open axis lies flow that the solver
        cannot see, so that part is better taken from the last frame.
        """
        if self._modes is None:
            modes = self._assimilated(self.observations(history), between_frames)
        else:
            modes = self._modes + self._correction(self._modes, self.observations(history[-1:])[0])
        start, found = smoothed(self._sampled(modes)[-1], self._grid), []
        for _ in range(frames):
            between_frames()
            modes = self._advanced(modes)
            found.append(self._sampled(modes))
        self._modes, solved = modes, torch.stack(found)
        solved[:, -1] -= start
        return solved

    def _sampled(self, modes: Tensor) -> Tensor:
        fields = self._interpolator.sampled(self._equation.fields(modes))
        return torch.cat([self._interpolator.observed(modes) if self._vorticity else fields[:-1], fields[-1:]])

    def _correction(self, modes: Tensor, observed: Tensor) -> Tensor:
        return self._interpolator.modes(observed - self._interpolator.observed(modes), _LATER_ITERATIONS)

    def _assimilated(self, observations: Tensor, between_frames: Callable[[], None]) -> Tensor:
        shell = self._interpolator.box.shell
        modes = self._interpolator.modes(observations[0], _FIRST_ITERATIONS)
        total = torch.zeros_like(modes)
        for index, observed in enumerate(observations[1:]):
            between_frames()
            self._keep_energy_of(modes)
            modes = self._advanced(modes)
            correction = self._correction(modes, observed)
            modes = modes + correction
            if index:  # the first correction mostly mends the start
                total += correction
        if len(observations) > 2:
            self._force = total * ((shell > 0) & (shell <= _FORCED_SHELLS)) * (_FORCE_SHARE / (len(observations) - 2))
        self._keep_energy_of(modes)
        return modes

    def _keep_energy_of(self, modes: Tensor) -> None:
        if self._fitted.steady:
            energy = self._interpolator.box.shell_energy(modes)[1:]
            self._kept = energy.sum(), energy.cumsum(0) - energy < energy.sum() / 2

    def _advanced(self, modes: Tensor) -> Tensor:
        box, self._force = self._interpolator.box, self._force * _FORCE_MEMORY
        modes = self._equation.advance(modes, 1.0, MAX_STEPS).add_(self._force)
        if self._kept is None:
            return modes
        (kept, large), energy = self._kept, box.shell_energy(modes)[1:]
        growth = 1 + (kept - energy.sum()) / (energy.where(large, 0).sum() + 1e-30)
        return box.rescale(modes, growth.clamp(_MOST_GAIN**-2, _MOST_GAIN**2).sqrt().where(large, 1))


def smoothed(field: Tensor, grid: Grid, half_width: int = _SMOOTHING) -> Tensor:
    """(..., *space) after two moving averages along each axis. Beyond an open end, the last cell is repeated."""
    for dim, wraps in zip(range(-grid.dims, 0), grid.periodic, strict=True):
        size = field.shape[dim]
        cells = torch.arange(-2 * half_width, size + 2 * half_width, device=field.device)
        field = field.index_select(dim, cells % size if wraps else cells.clamp(0, size - 1))
        for _ in range(2):
            field = field.unfold(dim, 2 * half_width + 1, 1).mean(-1)
    return field
