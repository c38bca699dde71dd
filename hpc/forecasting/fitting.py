"""What a forecaster takes from its training data at a run's first start, and what --init keeps of its parent's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datastore.format.metadata import grouped
from hpc.engine.randomness import generator
from hpc.engine.task import FirstStart, Weights
from hpc.forecasting import conditions, masks, solenoidal, symmetry_fit
from hpc.forecasting.config import ForecastRecipe
from hpc.forecasting.fitted import Fitted, Inputs, Symmetries, components
from hpc.forecasting.grid import Grid
from hpc.forecasting.prior import Solver
from hpc.forecasting.prior_choice import Choice, PriorChooser, Window
from hpc.forecasting.prior_fit import PriorFit, PriorFitter
from hpc.forecasting.priors import ChosenPrior, Prior
from hpc.forecasting.series import Series, spread

#: Between these many windows are measured: as many as hold `_VALUES` values.
_FEWEST_WINDOWS, _MOST_WINDOWS, _VALUES = 4, 16, 1 << 26
#: The law behind the symmetries is fitted on this many small blocks.
_BLOCKS = 16
#: A prior is chosen on as many windows as hold this many points, within these limits.
_CHOICE_POINTS, _CHOICE_WINDOWS = 1 << 17, (2, 16)
#: The solver needs this many points along each axis.
_SMALLEST_BOX = 8
#: The least scale, in standardised units, so that a channel that hardly changes is not divided by 0.
_LEAST_SCALE = 1e-4
#: Projection is harmless if it moves the truth by less than this share of the base's error, or by rounding.
_HARMLESS, _ROUNDING = 0.1, 1e-5
#: --init keeps a normalisation that is within this factor of the new data's.
_STILL_SUITS = 3.0


@dataclass(frozen=True)
class Fit:
    """What a new model is made from."""

    fitted: Fitted
    #: The model's own buffers, by name.
    buffers: Weights
    #: What was decided, for the log.
    notes: list[str]


class Fitter:
    """Measures the training split. `crop` is the grid of a training sample."""

    def __init__(self, recipe: ForecastRecipe, series: Series, crop: Grid, start: FirstStart) -> None:
        self._recipe, self._series, self._crop, self._start = recipe, series, crop, start
        self._grid, self._notes = series.grid, list[str]()
        self._targets = recipe.first_targets(series.store, "train", recipe.data.rounds)
        self._trajectories = sorted(set(map(series.store.trajectory_of, self._targets.tolist())))
        values = (recipe.model.history + recipe.model.horizon) * len(series.channels) * math.prod(self._grid.shape)
        self._windows = min(_MOST_WINDOWS, max(_FEWEST_WINDOWS, _VALUES // values))
        self._mean, self._std = (torch.from_numpy(x).view(-1, *[1] * self._grid.dims) for x in series.statistics())
        parent = start.parent
        same_method = parent is not None and parent.recipe["method"] == recipe.method
        self._parent = Fitted.read(parent.fitted, parent.data) if parent and same_method else None

    def fit(self) -> Fit:
        """Fits whatever the recipe asks for and the data allows."""
        recipe, series = self._recipe, self._series
        units, found = self._vector_units()
        wanted = recipe.model.prior
        if wanted and self._parent and not self._parent.inputs.prior:
            self._notes.append("The prior is off: the weights of --init were trained without one.")
            wanted = False
        prior = self._prior(units) if wanted is True else None
        choice = self._choice(units) if isinstance(wanted, str) else None
        inputs = self._inputs(has_prior=bool(prior or choice))
        for trajectory in spread(self._trajectories, _FEWEST_WINDOWS):
            series.conditions(inputs, trajectory)  # raises if the store lacks an input of the parent's
        buffers = {"mean": self._mean, "std": self._std}
        if prior:
            buffers["closure"] = torch.tensor([prior.closure.viscosity, *prior.closure.forcing_gains])
        if recipe.model.residual:
            buffers |= self._scales(self._prior_maker(prior, choice))
        has_velocity_units = bool(series.velocity) and series.velocity[0] in found
        fitted = Fitted(
            channels=series.channels,
            axes=list(self._grid.axes),
            padding=list(self._crop.periodic),
            inputs=inputs,
            steady=series.steady(),
            masked=series.masked,
            solver=prior.units if prior else None,
            assimilation=choice.assimilation if choice else None,
            lagrangian=choice.lagrangian if choice else None,
            symmetries=self._symmetries(units, inputs) if recipe.data.augment else None,
            solenoidal=self._solenoidal(units, buffers.get("scale")) if has_velocity_units else None,
        )
        if recipe.model.periodic and not all(self._crop.periodic):
            names = ", ".join(axis.name for axis in self._crop.axes if not axis.periodic)
            self._notes.append(f"Periodic padding is off along {names}, where the training frames do not wrap.")
        return Fit(fitted, self._with_parents_normalisation(buffers), self._notes)

    def _read(self, start: int, count: int) -> Tensor:
        self._start.check_stop()
        return torch.from_numpy(self._series.read(start, count))

    def _standard(self, start: int, count: int) -> Tensor:
        return (self._read(start, count) - self._mean) / self._std

    def _vector_units(self) -> tuple[np.ndarray, set[int]]:
        """Factors that give the standardised components of each vector one unit, and the channels that have one.

        They come from the vector's divergence. Where that does not vanish they are 1, as in an isotropic flow.
        """
        channels, units, found = self._series.channels, np.ones(len(self._series.channels)), set[int]()
        for group in (*grouped(channels, "vector").values(), *grouped(channels, "axial").values()):
            if numbers := components(group, self._grid.dims):
                frames = (self._standard(frame, 1)[0, numbers] for frame in spread(self._targets, self._windows))
                if (factors := solenoidal.component_units(frames, self._grid)) is not None:
                    units[numbers] = factors
                    found.update(numbers)
        return units, found

    def _prior(self, units: np.ndarray) -> PriorFit | None:
        series, grid, velocity = self._series, self._grid, self._series.velocity
        whole_box = all(grid.periodic) and grid.shape == tuple(series.store.space) and not any(grid.stretched)
        if not (velocity and whole_box and min(grid.shape) >= _SMALLEST_BOX) or series.masked:
            self._notes.append(
                "The solver prior is off: it needs a velocity without gaps, on an even grid that wraps along every "
                f"axis and has at least {_SMALLEST_BOX} points along each."
            )
            return None
        targets = spread(self._targets, 4)[1:3] or spread(self._targets, 1)
        windows = [self._read(frame - 1, self._recipe.model.horizon + 1).to(self._start.device) for frame in targets]
        mean, std = (values[velocity].astype(np.float64) for values in series.statistics())
        gains = units[velocity] / std * grid.directions[::-1]
        fit = PriorFitter(windows, grid, series.dt, velocity, self._start.check_stop).fit(mean.tolist(), gains.tolist())
        if fit is None or not any(fit.units.solved):
            self._notes.append("The solver prior is off: it is no better than persistence on any channel.")
            return None
        self._notes.append(self._describe(fit))
        return fit

    def _choice(self, units: np.ndarray) -> Choice | None:
        """Each channel's best prior, or None if none is better than the last frame."""
        series, grid, settings = self._series, self._grid, self._recipe.model
        curls = [index for index, channel in enumerate(series.channels) if channel.role == "axial"]
        observed = series.velocity or (curls if grid.dims == 2 and len(curls) == 1 else [])
        if settings.prior != "auto" or series.masked or any(grid.stretched) or min(grid.shape) < _SMALLEST_BOX:
            observed = []
        if not (series.velocity or observed):
            self._notes.append("The prior is off: it needs a velocity along every axis, or a vorticity for the solver.")
            return None
        count = int(np.clip(_CHOICE_POINTS // math.prod(grid.shape), *_CHOICE_WINDOWS))
        windows = [self._window(target) for target in spread(self._targets, 2 * count + 1)[1::2] or self._targets[:1]]
        mean, std = (values.astype(np.float64) for values in series.statistics())
        chooser = PriorChooser(windows, grid, series.dt, mean, std, self._start.check_stop)
        signed = units[observed] * (grid.directions[::-1] if len(observed) > 1 else 1)
        choice = chooser.choose(series.velocity, observed, signed, self._energy_change(observed))
        if not (choice.lagrangian or choice.assimilation):
            self._notes.append("The prior is off: none is better than persistence on any channel.")
            return None
        outcomes = zip(series.channels, choice.outcomes, strict=True)
        listed = ", ".join(f"{channel.name} {name} ({error:.2f})" for channel, (name, error) in outcomes)
        self._notes.append(f"Each channel's prior, and its error over persistence's: {listed}.")
        if solver := choice.assimilation:
            gains, drift = (", ".join(f"{x:.3g}" for x in xs) for xs in (solver.carrier.gains, solver.carrier.drift))
            self._notes.append(
                f"Solver prior: viscosity {solver.viscosity:.3g}; damping {solver.damping:.3g}; units {gains}; drift "
                f"{drift}; the energy is {'kept steady' if solver.steady else 'left to decay'}."
            )
        return choice

    def _window(self, target: int) -> Window:
        history, horizon = self._recipe.model.history, self._recipe.model.horizon
        frames = self._read(target - history, history + horizon)
        past, device = frames[:history], self._start.device
        if self._series.masked:
            past = masks.filled((past - self._mean) / self._std, self._grid.dims) * self._std + self._mean
        return Window(past.to(device), frames[history:].to(device))

    def _energy_change(self, channels: list[int]) -> float:
        """The share by which the variance of these channels grows over a horizon, on average."""
        if not channels:
            return 0.0
        horizon, changes = self._recipe.model.horizon, []
        for target in spread(self._targets, _MOST_WINDOWS):
            first, last = (
                self._standard(f, 1)[0, channels].square().mean() for f in (target - 1, target - 1 + horizon)
            )
            changes.append(last / first - 1)
        return torch.stack(changes).nanmean().item()

    def _prior_maker(self, fit: PriorFit | None, choice: Choice | None) -> Callable[[], Prior] | None:
        grid, dt, velocity, device = self._grid, self._series.dt, self._series.velocity, self._start.device
        if choice:
            paths, solver = choice.lagrangian, choice.assimilation
            return lambda: ChosenPrior(paths, solver, grid=grid, dt=dt, velocity=velocity, device=device)
        return (lambda: Solver(grid.spacing, dt, fit.closure, fit.units, velocity)) if fit else None

    def _describe(self, fit: PriorFit) -> str:
        def listed(values: list[float] | tuple[float, ...], form: str = ".3g") -> str:
            return ", ".join(format(value, form) for value in values)

        errors = []
        for index, channel in enumerate(self._series.channels):
            density = fit.units.densities[index]
            if fit.units.solved[index]:
                as_pressure = f" (density {density:.3g})" if density else ""
                errors.append(f"{channel.name} {fit.relative_errors[index]:.2f}{as_pressure}")
            else:
                errors.append(f"{channel.name} persists")
        return (
            f"Solver prior: viscosity {fit.closure.viscosity:.3g}; forcing gains of the largest shells "
            f"{listed(fit.closure.forcing_gains, '.2f')}; velocity units {listed(fit.units.gains)} of length over "
            f"time; drift {listed(fit.units.drift, '.2g')}. Its error over persistence's: {', '.join(errors)}."
        )

    def _inputs(self, has_prior: bool) -> Inputs:
        if self._parent:
            prior = self._parent.inputs.prior and bool(self._recipe.model.prior)
            own = {"prior": prior, "zeros_are_missing": self._series.zeros_are_missing}
            return self._parent.inputs.model_copy(update=own)
        store = self._series.store
        inputs = Inputs(
            prior=has_prior,
            mask=self._series.masked,
            zeros_are_missing=self._series.zeros_are_missing,
            constants=conditions.fit_constants(store, spread(self._trajectories, _MOST_WINDOWS), self._series.region),
            parameters=conditions.fit_parameters(store, self._trajectories, self._recipe.data.parameters),
            stretched=[axis for axis, stretched in enumerate(self._grid.stretched) if stretched],
        )
        names = ["the mask of missing values"] if inputs.mask else []
        names += [scale.name for scale in (*inputs.constants, *inputs.parameters)]
        names += [f"the spacing along {self._grid.axes[axis].name}" for axis in inputs.stretched]
        if names:
            self._notes.append(f"Besides the frames, the network is given: {', '.join(names)}.")
        return inputs

    def _scales(self, new_prior: Callable[[], Prior] | None) -> Weights:
        """The root mean square of the change over each lag, and of the base's error at each lead."""
        history, horizon = self._recipe.model.history, self._recipe.model.horizon
        changes, errors = [], []
        for target in spread(self._targets, _FEWEST_WINDOWS if new_prior else self._windows):
            window = self._read(target - history, history + horizon)
            base = window[history - 1]
            if new_prior:
                base = new_prior().forecast(self._window(target).history, horizon, self._start.check_stop).cpu()
            changes.append(self._mean_squares(window[1 : max(history, horizon) + 1] - window[0]))
            errors.append(self._mean_squares(window[history:] - base))
        return {
            name: (torch.stack(squares).nanmean(0).sqrt() / self._std).nan_to_num(1, 1).clamp_min(_LEAST_SCALE)
            for name, squares in (("lag_scale", changes), ("scale", errors))
        }

    def _mean_squares(self, differences: Tensor) -> Tensor:
        return differences.square_().nanmean(tuple(range(-self._grid.dims, 0)), keepdim=True)

    def _solenoidal(self, units: np.ndarray, scale: Tensor | None) -> list[float] | None:
        """The factors of the stored components in a divergence that vanishes, if projection does the truth no harm."""
        velocity = self._series.velocity
        if self._series.masked:
            return None
        factors = torch.from_numpy(units[velocity]).float().view_as(self._std[velocity])
        allowed = _ROUNDING + (0 if scale is None else _HARMLESS * (scale[0, velocity] * factors).abs().mean().item())
        for frame in spread(self._targets, _FEWEST_WINDOWS):
            vector = (self._standard(frame, 1)[0, velocity] * factors).to(self._start.device)
            if not (solenoidal.project(vector, self._grid) - vector).square().mean().sqrt().item() < allowed:
                return None
        if self._recipe.evaluate.project == "auto":
            self._notes.append("The training velocity is divergence-free, so forecasts are made so too.")
        return (factors / self._std[velocity]).flatten().tolist()

    def _symmetries(self, units: np.ndarray, inputs: Inputs) -> Symmetries:
        series = self._series
        orientations, shifts = symmetry_fit.fit_symmetries(
            self._evidence(inputs), self._grid, series.channels, units, self._start.check_stop
        )
        if any(channel.role != "scalar" for channel in series.store.meta.constants):
            orientations = orientations[:1]  # a constant vector, such as gravity, fixes the directions
        # A crop is no longer periodic, and may be turned only if that keeps its shape.
        shape = list(self._crop.shape)
        orientations = [turn for turn in orientations if [shape[axis] for axis in turn.order] == shape]
        shifts = [shifted and wraps for shifted, wraps in zip(shifts, self._crop.periodic, strict=True)]
        shifted = ", ".join(axis.name for axis, shifted in zip(self._grid.axes, shifts, strict=True) if shifted)
        self._notes.append(
            f"Augmentation: the data looks the same in {len(orientations)} orientation(s), and under shifts along "
            f"{shifted or 'no axis'}."
        )
        mean, std = series.statistics()
        return Symmetries(orientations=orientations, shifts=shifts, centres=mean.tolist(), units=(units / std).tolist())

    def _evidence(self, inputs: Inputs) -> symmetry_fit.Evidence:
        series, store, random = self._series, self._series.store, generator(0, "symmetry")
        block = [min(n, symmetry_fit.BLOCK_SIDE[self._grid.dims]) for n in self._grid.shape]
        steps, constants = [], []
        for frame in np.resize(spread(self._targets, _BLOCKS), _BLOCKS).tolist():
            self._start.check_stop()
            corner = random.integers(np.subtract(self._grid.shape, block) + 1).tolist()
            region = tuple(slice(low, low + n) for low, n in zip(corner, block, strict=True))
            steps.append((torch.from_numpy(series.read(frame - 1, 2, region)) - self._mean) / self._std)
            fields = series.conditions(inputs, store.trajectory_of(frame))[: len(inputs.constants)]
            constants.append(torch.from_numpy(fields[:, *region].copy()))
        pairs = self._distant_pairs(inputs)
        distant = [torch.stack([symmetry_fit.coarsened(self._standard(f, 1)[0]) for f in pair]) for pair in pairs]
        independent = all(store.trajectory_of(a) != store.trajectory_of(b) for a, b in pairs)
        return symmetry_fit.Evidence(torch.stack(steps), torch.stack(constants), torch.stack(distant), independent)

    def _distant_pairs(self, inputs: Inputs) -> list[tuple[int, int]]:
        """Pairs of training frames that share their parameters, and lie half of those frames apart."""
        store, alike = self._series.store, dict[tuple[object, ...], list[int]]()
        for frame in self._targets.tolist():
            parameters = conditions.parameters_of(store, store.trajectory_of(frame))
            alike.setdefault(tuple(parameters[scale.name] for scale in inputs.parameters), []).append(frame)
        pairs = [pair for frames in alike.values() for pair in zip(frames, frames[len(frames) // 2 :], strict=False)]
        return [pairs[index] for index in spread(range(len(pairs)), self._windows)]

    def _with_parents_normalisation(self, own: Weights) -> Weights:
        """The weights of --init speak in their own normalisation, so each channel keeps it while it suits the data."""
        parent = self._start.parent_weights
        shared = [name for name in own if parent and name in parent and parent[name].shape == own[name].shape]
        if parent is None or not {"mean", "std"} <= set(shared):
            return own
        suits = _suits(parent["std"], own["std"]) & ((parent["mean"] - own["mean"]).abs() < _STILL_SUITS * own["std"])
        merged = own | {name: parent[name].where(suits, own[name]) for name in ("mean", "std")}
        for name in {"scale", "lag_scale"} & set(own):
            merged[name] = own[name] * own["std"] / merged["std"]
            if name in shared:
                merged[name] = parent[name].where(_suits(parent[name], merged[name]).all(0), merged[name])
        if unsuited := [c.name for c, kept in zip(self._series.channels, suits.flatten(), strict=True) if not kept]:
            self._notes.append(f"The normalisation of {', '.join(unsuited)} is this store's, being far from --init's.")
        return merged


def _suits(kept: Tensor, fitted: Tensor) -> Tensor:
    return (kept < _STILL_SUITS * fitted) & (fitted < _STILL_SUITS * kept)
