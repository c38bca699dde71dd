"""Fits the solver prior to training windows: its units, its drift, its closure, and the channels that it serves.

Nothing is taken from the units that the store happens to have. Each quantity is fitted in a way that rescales with the
data, so the forecast is the same in any units.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datastore.physics.navier_stokes import NavierStokes
from hpc.forecasting.fitted import SolverUnits
from hpc.forecasting.grid import Grid, gram, spectral_grid
from hpc.forecasting.prior import Closure, Solver, amplitude_lost, solver_velocity

#: The viscosity starts from u'·Δx over this cell Reynolds number, and walks by up to this many factors of two.
_CELL_REYNOLDS, _MOST_DOUBLINGS = 32, 6
_GAUSS_NEWTON_STEPS = 3


@dataclass(frozen=True)
class PriorFit:
    """The fitted prior."""

    units: SolverUnits
    closure: Closure
    #: For each channel, the solver's root mean square error over persistence's, on the windows of the fit.
    relative_errors: list[float]


@dataclass(frozen=True)
class _Trial:
    units: SolverUnits
    closure: Closure
    #: For each window, (frames, component + 1, *space) in the solver's units.
    solved: list[Tensor]
    #: The velocity's squared error, over that of forecasting its mean.
    error: float


@dataclass
class PriorFitter:
    """`windows` are each (1 + frames, channel, *space) in the store's units, on the device that is to do the work."""

    windows: Sequence[Tensor]
    grid: Grid
    dt: float
    #: The channels of the velocity along x, y[, z].
    velocity: list[int]
    #: Called between frames, and raises if the run is to stop.
    check_stop: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._box = spectral_grid(self.grid.shape, self.grid.spacing, self.windows[0].device)
        self._horizon = len(self.windows[0]) - 1

    def fit(self, centres: Sequence[float], gains: Sequence[float]) -> PriorFit | None:
        """None if the velocity does not carry itself along.

        `centres` are the components' means, and `gains` give them one unit, in which their size is about 1.
        """
        drift = [0.0] * self.grid.dims
        units = SolverUnits(centres=list(centres), gains=list(gains), drift=drift, densities=[], solved=[])
        steps = (pair for velocity in self._velocities(units) for pair in itertools.pairwise(velocity))
        speed, drift = self._regress(((before + after) / 2, after - before, 1) for before, after in steps)
        if not (math.isfinite(speed) and speed):
            return None
        units = _moved(units, speed, drift)
        for _ in range(_GAUSS_NEWTON_STEPS):
            units = self._improved(self._try(units, self._first_closure(units), frames=1))
        best = self._fit_viscosity(units)
        forced = replace(best.closure, forcing_gains=self._forcing_gains(best))
        best = _better(best, self._try(best.units, forced))
        best = _better(best, self._try(self._improved(best), best.closure))
        return self._judged(best) if math.isfinite(best.error) else None

    def _velocities(self, units: SolverUnits) -> list[Tensor]:
        return [solver_velocity(window, units, self.velocity) for window in self.windows]

    def _try(self, units: SolverUnits, closure: Closure, frames: int | None = None) -> _Trial:
        frames, solved, errors = frames or self._horizon, [], []
        for truth in self._velocities(units):
            solver = Solver(self.grid.spacing, self.dt, closure, units, self.velocity)
            solved.append(solver.solve(truth[0], frames, self.check_stop))
            errors.append((solved[-1][:, :-1] - truth[1 : frames + 1]).square().mean() / truth.square().mean())
        return _Trial(units, closure, solved, torch.stack(errors).mean().nan_to_num(math.inf).item())

    def _regress(self, cases: Iterable[tuple[Tensor, Tensor, int]]) -> tuple[float, list[float]]:
        """Least squares for a and c in: change = time × (a × advection - c·∇u), weighted towards the large scales.

        Each case is a velocity, the change to explain, and the number of frames over which that arose.
        """
        box, equation = self._box, NavierStokes(self._box, 0.0)
        weight = (box.inverse_k2 * box.shell_width**2 * box.multiplicity).sqrt() * box.resolved
        products = np.zeros((self.grid.dims + 2,) * 2)
        for velocity, change, frames in cases:
            modes, time = box.project(box.forward(velocity)), frames * self.dt
            causes = [equation.advection(modes), *(-slope * modes for slope in box.gradient)]
            products += gram([*(cause * (time * weight) for cause in causes), box.forward(change) * weight])
        if not np.isfinite(products).all():
            return 0.0, [0.0] * self.grid.dims
        sizes = np.sqrt(products.diagonal()[:-1]) + np.finfo(float).tiny
        scaled = np.linalg.lstsq(products[:-1, :-1] / sizes / sizes[:, None], products[:-1, -1] / sizes, rcond=1e-6)[0]
        speed, *drift = (scaled / sizes).tolist()
        return speed, drift

    def _improved(self, trial: _Trial) -> SolverUnits:
        """One Gauss-Newton step for the velocity's unit and the drift. It changes the unit by a factor of 2 at most."""
        cases = (
            (frame[:-1], truth[lead] - frame[:-1], lead)
            for solved, truth in zip(trial.solved, self._velocities(trial.units), strict=True)
            for lead, frame in enumerate(solved, 1)
        )
        faster, drift = self._regress(cases)
        return _moved(trial.units, min(2.0, max(0.5, 1 + faster)), drift)

    def _first_closure(self, units: SolverUnits) -> Closure:
        speed = solver_velocity(self.windows[0], units, self.velocity).std().item()
        return Closure(speed * max(self.grid.spacing) / _CELL_REYNOLDS)

    def _fit_viscosity(self, units: SolverUnits) -> _Trial:
        best = self._try(units, self._first_closure(units))
        for factor in (2, 0.5):
            start = best
            for _ in range(_MOST_DOUBLINGS):
                trial = self._try(units, Closure(best.closure.viscosity * factor))
                if _better(best, trial) is best:
                    break
                best = trial
            if best is not start:
                break
        return best

    def _forcing_gains(self, trial: _Trial) -> tuple[float, ...]:
        """Least squares: the gain that each shell of a forecast lacks, against what the solver took from that shell."""
        box, lost, lacking = self._box, [], []
        for solved, truth in zip(trial.solved, self._velocities(trial.units), strict=True):
            first, last, forecast = box.project(box.forward(torch.stack([truth[0], truth[-1], solved[-1, :-1]])))
            lost.append(amplitude_lost(box, first, forecast))
            lacking.append(amplitude_lost(box, last, forecast))
        x, y = torch.stack(lost), torch.stack(lacking)
        slope = (x * y).sum(0) / (x.square().sum(0) + 1e-8)
        return tuple(slope.nan_to_num(0).clamp(0, 1).tolist())

    def _judged(self, trial: _Trial) -> PriorFit:
        """Fits each other channel to the solver's pressure, and keeps the solver where it beats persistence."""
        units, densities, relative_errors = trial.units, [], []
        for channel in range(self.windows[0].shape[1]):
            series = torch.stack([window[:, channel] for window in self.windows])
            first, truth, density = series[:, :1], series[:, 1:], 0.0
            if channel in self.velocity:
                index = self.velocity.index(channel)
                forecast = torch.stack([solved[:, index] for solved in trial.solved]) / units.gains[index]
                target = truth - units.centres[index]
            else:
                pressure = torch.stack([solved[:, -1] for solved in trial.solved]).double()
                target = truth - first.mean(self._box.dims, keepdim=True)
                density = ((pressure * target).sum() / pressure.square().sum()).nan_to_num(0, 0, 0).item()
                forecast = density * pressure
            ratio = (forecast - target).square().mean() / (first - truth).square().mean()
            densities.append(density)
            relative_errors.append(ratio.sqrt().nan_to_num(math.inf).item())
        judged = {"densities": densities, "solved": [error < 1 for error in relative_errors]}
        return PriorFit(units.model_copy(update=judged), trial.closure, relative_errors)


def _better(kept: _Trial, other: _Trial) -> _Trial:
    """`other` must be better by more than rounding, or the choice would depend on the units."""
    return other if other.error < 0.999 * kept.error else kept


def _moved(units: SolverUnits, factor: float, drift: Sequence[float]) -> SolverUnits:
    gains = [gain * factor for gain in units.gains]
    return units.model_copy(update={"gains": gains, "drift": np.add(units.drift, drift).tolist()})
