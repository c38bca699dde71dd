"""Fits Lagrangian persistence and the assimilating solver to training windows, and gives each channel the better.

Every quantity is fitted in a way that rescales with the data, so the choice and the forecast are the same in any units.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpc.forecasting import lagrangian
from hpc.forecasting.assimilation import AssimilatingSolver, smoothed
from hpc.forecasting.fitted import Assimilation, Carrier, Lagrangian
from hpc.forecasting.grid import Grid, gram

#: A channel gets a prior if that leaves at most this share of the error that it would have otherwise.
_WORTHWHILE = 0.97
#: The half-widths of the filters of successive Gauss-Newton steps. Wide ones find motions of several cells.
_PATH_FILTERS, _SOLVER_FILTERS = (2, 2, 1, 1, 0, 0), (1, 1, 1)
#: The solver's first guess moves the flow by this many cells a frame, or turns it by this many radians.
_FIRST_SPEED = 0.2
#: No flow that moves by more cells a frame than this is worth solving.
_FASTEST = 8.0
#: The searches start from these: the damping over u', and the viscosity over u'·Δx.
_DAMPING, _VISCOSITY = 0.8, 1 / 256
#: The Gauss-Newton steps on whole windows, without a filter.
_FINE_STEPS = 2
#: A trial is kept if it leaves this share of the squared error, which rounding cannot do. A search goes on until a
#: trial leaves more than the second.
_BETTER, _WORSE = 0.995, 1.003
#: Searches take at most this many steps, each by one of these factors.
_MOST_SEARCH_STEPS = 6
_PATH_STEP, _SPEED_STEP, _VISCOSITY_STEP, _DAMPING_STEP = 1.25, 1.07, 2.0, 1.6

T = TypeVar("T")


class Window(NamedTuple):
    """Consecutive frames in the store's units, each (time, channel, *space)."""

    #: With its gaps filled.
    history: Tensor
    #: NaN where it is missing.
    truth: Tensor


@dataclass(frozen=True)
class Choice:
    """The priors that some channel uses."""

    lagrangian: Lagrangian | None
    assimilation: Assimilation | None
    #: For each channel, the name of its prior and its error over persistence's.
    outcomes: list[tuple[str, float]]


@dataclass
class PriorChooser:
    """`mean` and `std` have one entry per channel. The windows are on the device that is to do the work."""

    windows: Sequence[Window]
    grid: Grid
    dt: float
    mean: np.ndarray
    std: np.ndarray
    #: Called between frames, and raises if the run is to stop.
    check_stop: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._device, self._horizon = self.windows[0].truth.device, len(self.windows[0].truth)

    def choose(self, velocity: list[int], observed: list[int], units: np.ndarray, energy_change: float) -> Choice:
        """Lagrangian persistence is tried if there is a `velocity`, and the solver if it has `observed` channels.

        `units` give the standardised observed channels one unit. `energy_change` is the share by which their variance
        grows over a horizon in the training data, on average.
        """
        errors, names = np.ones(len(self.mean)), ["persistence"] * len(self.mean)
        paths, solver = None, None
        if velocity:
            paths, found = self._lagrangian(velocity)
            used = found < _WORTHWHILE
            paths = paths.model_copy(update={"weights": np.where(used, paths.weights, 0).tolist()})
            errors, names = np.where(used, found, 1), ["Lagrangian" if use else "persistence" for use in used]
        if observed and (solving := self._assimilation(observed, units, energy_change)):
            channels = np.flatnonzero(solving[1] < _WORTHWHILE * errors).tolist()
            solver = solving[0].model_copy(update={"channels": channels}) if channels else None
            for channel in channels:
                errors[channel], names[channel] = solving[1][channel], "solver"
        return Choice(paths if "Lagrangian" in names else None, solver, list(zip(names, errors.tolist(), strict=True)))

    def _relative_errors(self, windows: Sequence[Window], forecasts: Sequence[Tensor]) -> np.ndarray:
        def squares(forecast: Tensor, truth: Tensor) -> Tensor:
            return (forecast - truth).where(~truth.isnan(), 0).transpose(0, 1).flatten(1).double().square().sum(1)

        ours = torch.stack([squares(forecast, w.truth) for w, forecast in zip(windows, forecasts, strict=True)]).sum(0)
        theirs = torch.stack([squares(w.history[-1], w.truth) for w in windows]).sum(0)
        return (ours / theirs).sqrt().nan_to_num(math.inf, math.inf).cpu().numpy()

    def _slopes(self, fields: Tensor) -> list[Tensor]:
        """The change from cell to cell along x, y[, z]."""
        slopes = []
        for dim in range(-1, -self.grid.dims - 1, -1):
            if self.grid.periodic[dim] or fields.shape[dim] == 1:
                slopes.append((fields.roll(-1, dim) - fields.roll(1, dim)) / 2)
            else:
                slopes.append(torch.gradient(fields, dim=dim)[0])
        return slopes

    def _products(self, causes: list[Tensor], effect: Tensor, half_width: int = 0) -> np.ndarray:
        """For least squares: the inner products of the smoothed fields, where the effect is known."""
        fields = [field.where(~effect.isnan(), 0) for field in (*causes, effect)]
        return gram([smoothed(field, self.grid, half_width) for field in fields] if half_width else fields)

    def _lagrangian(self, velocity: list[int]) -> tuple[Lagrangian, np.ndarray]:
        paths, dims = lagrangian.Paths(self.grid, self.dt, velocity, self._device), self.grid.dims
        carrier = Carrier(centres=self.mean[velocity].tolist(), gains=[0.0] * dims, drift=[0.0] * dims)
        std = torch.from_numpy(self.std).float().view(-1, *[1] * dims).to(self._device)
        for half_width in _PATH_FILTERS:
            products = np.zeros((2 * dims + 1,) * 2)
            for history, truth in self.windows:
                self.check_stop()
                last = history[-1]
                moved = paths.upstream(last, paths.displacement(last, carrier))
                slopes = self._slopes((moved + truth[0].where(~truth[0].isnan(), moved)) / (2 * std))
                by_drift = [-slope * cells for slope, cells in zip(slopes, paths.cells_per_speed, strict=True)]
                by_gain = [cause * (last[c] - self.mean[c]) for cause, c in zip(by_drift, velocity, strict=True)]
                products += self._products([*by_gain, *by_drift], (truth[0] - moved) / std, half_width)
            gains, drift = np.split(np.add(_least_squares(products), [*carrier.gains, *carrier.drift]), 2)
            carrier = carrier.model_copy(update={"gains": gains.tolist(), "drift": drift.tolist()})

        def weighted(factor: float) -> tuple[Lagrangian, np.ndarray]:
            faster = carrier.model_copy(update={"gains": [gain * factor for gain in carrier.gains]})
            return self._weighted(paths, faster)

        # Pressure opposes advection, so the speed that explains one frame by advection alone is too low.
        return _searched(weighted, _PATH_STEP, lambda errors: np.square(errors.clip(max=1)).mean())

    def _weighted(self, paths: lagrangian.Paths, carrier: Carrier) -> tuple[Lagrangian, np.ndarray]:
        """Fits the weights of the two changes, for each lead and channel."""
        products = np.zeros((self._horizon, len(self.mean), 3, 3))
        for history, truth in self.windows:
            self.check_stop()
            for lead, terms in enumerate(paths.changes(history, carrier, self._horizon)):
                for channel, change in enumerate(truth[lead] - history[-1]):
                    products[lead, channel] += self._products(list(terms[:, channel]), change)
        weights = np.array([[_least_squares(channel) for channel in lead] for lead in products])
        explained, total = (weights * products[..., :2, 2]).sum((0, 2)), products[..., 2, 2].sum(0)
        errors = np.sqrt((1 - explained / (total + np.finfo(float).tiny)).clip(min=0))
        return Lagrangian(carrier=carrier, weights=weights.transpose(0, 2, 1).tolist()), errors

    def _solver(self, fitted: Assimilation) -> AssimilatingSolver:
        return AssimilatingSolver(fitted, self.grid, self.dt, self._device)

    def _assimilation(
        self, observed: list[int], units: np.ndarray, energy_change: float
    ) -> tuple[Assimilation, np.ndarray] | None:
        """None if the flow does not carry itself along at a speed that can be solved."""
        windows, length = self.windows[:: max(1, len(self.windows) // 2)][:2], max(self.grid.spacing)
        speed = _FIRST_SPEED * length / self.dt
        gains = _FIRST_SPEED / self.dt * units / self.std[observed] * (length if len(observed) > 1 else 1)
        carrier = Carrier(centres=self.mean[observed].tolist(), gains=gains.tolist(), drift=[0.0] * self.grid.dims)
        fitted = Assimilation(
            observed=observed,
            carrier=carrier,
            damping=_DAMPING * speed,
            viscosity=_VISCOSITY * speed * length,
            steady=False,
        )
        for half_width in _SOLVER_FILTERS:
            fitted = self._improved(windows, fitted, half_width)
            if not fitted.damping < _DAMPING * _FASTEST * length / self.dt:
                return None
        fitted = fitted.model_copy(update={"steady": energy_change > self._energy_change(windows, fitted) / 2})

        def error(errors: np.ndarray) -> float:
            return np.square(errors[observed]).mean()

        def search(
            start: tuple[Assimilation, np.ndarray], change: Callable[[Assimilation, float], Assimilation], step: float
        ) -> tuple[Assimilation, np.ndarray]:
            return _searched(lambda factor: self._judged(windows, change(start[0], factor)), step, error, start)

        best = search(self._judged(windows, fitted), _more_viscous, _VISCOSITY_STEP**2)
        for _ in range(_FINE_STEPS):
            other = self._judged(windows, self._improved(windows, best[0], half_width=0))
            best = other if error(other[1]) < _BETTER * error(best[1]) else best
        for change, step in ((_faster, _SPEED_STEP), (_more_viscous, _VISCOSITY_STEP), (_more_damped, _DAMPING_STEP)):
            best = search(best, change, step)
        return self._judged(self.windows, best[0]) if len(self.windows) > len(windows) else best

    def _improved(self, windows: Sequence[Window], fitted: Assimilation, half_width: int) -> Assimilation:
        """One Gauss-Newton step for the speed and the drift. It changes the speed by a factor of 4 at most."""
        products, length = np.zeros((self.grid.dims + 2,) * 2), max(self.grid.spacing)
        for history, truth in windows:
            # The rough steps start from one frame, since a wrong speed would spoil the assimilation of several.
            solver, leads = self._solver(fitted), 1 if half_width else len(truth)
            solved = solver.solve(history[-1:] if half_width else history, leads + 1, self.check_stop)[:, :-1]
            path, after = torch.cat([solver.observations(history[-1:]), solved]), solver.observations(truth[:leads])
            for lead in range(1, leads + 1):
                slopes = zip(self._slopes((path[lead] + after[lead - 1]) / 2), self.grid.spacing[::-1], strict=True)
                by_drift = [-slope * (lead * length / step) for slope, step in slopes]
                by_speed = (path[lead + 1] - path[lead - 1]) * (lead / 2)
                for cause, speed in zip(by_drift, fitted.carrier.drift, strict=True):
                    by_speed -= cause * (speed * self.dt / length)
                products += self._products([by_speed, *by_drift], after[lead - 1] - path[lead], half_width)
        faster, *cells = _least_squares(products).tolist()
        factor = math.copysign(min(4, max(0.25, abs(1 + faster))), 1 + faster)
        drift = [speed + more * length / self.dt for speed, more in zip(fitted.carrier.drift, cells, strict=True)]
        fitted = _faster(fitted, factor)
        if half_width:  # until they are searched, both follow the speed
            fitted = _more_damped(_more_viscous(fitted, abs(factor)), abs(factor))
        return fitted.model_copy(update={"carrier": fitted.carrier.model_copy(update={"drift": drift})})

    def _energy_change(self, windows: Sequence[Window], fitted: Assimilation) -> float:
        """The share by which the variance of what is observed grows over a horizon, if nothing drives the flow."""
        changes = []
        for history, _ in windows:
            solver = self._solver(fitted)
            solved = solver.solve(history[-2:], self._horizon + 1, self.check_stop)[:, :-1]
            changes.append(solved[-1].square().mean() / solved[0].square().mean() - 1)
        return torch.stack(changes).mean().item()

    def _judged(self, windows: Sequence[Window], fitted: Assimilation) -> tuple[Assimilation, np.ndarray]:
        """Fits every other channel to the solver's pressure, and scores them all."""
        solvers = [self._solver(fitted) for _ in windows]
        solved = [s.solve(w.history, self._horizon, self.check_stop) for s, w in zip(solvers, windows, strict=True)]
        densities = [0.0] * len(self.mean)
        for channel in set(range(len(self.mean))) - set(fitted.observed):
            products = np.zeros((2, 2))
            for (history, truth), fields in zip(windows, solved, strict=True):
                products += self._products(
                    [fields[:, -1]], truth[:, channel] - smoothed(history[-1, channel], self.grid)
                )
            densities[channel] = _least_squares(products).item() * (self.dt / max(self.grid.spacing)) ** 2
        fitted = fitted.model_copy(update={"densities": densities, "channels": list(range(len(self.mean)))})
        forecasts = [self._solver(fitted).frames(f, w.history[-1]) for f, w in zip(solved, windows, strict=True)]
        return fitted, self._relative_errors(windows, forecasts)


def _faster(fitted: Assimilation, factor: float) -> Assimilation:
    carrier = fitted.carrier.model_copy(update={"gains": [gain * factor for gain in fitted.carrier.gains]})
    return fitted.model_copy(update={"carrier": carrier})


def _more_viscous(fitted: Assimilation, factor: float) -> Assimilation:
    return fitted.model_copy(update={"viscosity": fitted.viscosity * factor})


def _more_damped(fitted: Assimilation, factor: float) -> Assimilation:
    return fitted.model_copy(update={"damping": fitted.damping * factor})


def _least_squares(products: np.ndarray) -> np.ndarray:
    """The coefficients of the causes, from their inner products with each other and, last, with the effect."""
    if not np.isfinite(products).all():
        return np.zeros(len(products) - 1)
    sizes = np.sqrt(products.diagonal()[:-1])
    sizes[sizes == 0] = 1
    scaled = np.linalg.lstsq(products[:-1, :-1] / sizes / sizes[:, None], products[:-1, -1] / sizes, rcond=1e-5)[0]
    return scaled / sizes


def _searched(
    trial: Callable[[float], tuple[T, np.ndarray]],
    step: float,
    error: Callable[[np.ndarray], float],
    at_one: tuple[T, np.ndarray] | None = None,
) -> tuple[T, np.ndarray]:
    """Walks a factor up or else down from 1, to the least error. Upwards, it goes on while that is flat."""
    best = start = at_one or trial(1.0)
    for direction in (1, -1):
        for power in range(1, _MOST_SEARCH_STEPS + 1):
            other = trial(step ** (direction * power))
            if error(other[1]) < _BETTER * error(best[1]):
                best = other
            elif direction < 0 or not error(other[1]) < _WORSE * error(best[1]):
                break
        if best is not start:
            break
    return best
