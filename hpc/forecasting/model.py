"""The forecaster: a backbone, with what turns frames into its inputs and its output into frames.

The network predicts in a "working" space. In the plain form that is the standardised field. In the residual form it is
(field - base) / scale, where the base is the last frame or a prior's forecast, and `scale` is the typical error of
that base at each lead and channel.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore import InputError, Store
from hpc.engine.metadata import DataDescription
from hpc.engine.model import StandardisedModel
from hpc.engine.noise import normal
from hpc.engine.randomness import generator
from hpc.forecasting import backbones, masks, solenoidal
from hpc.forecasting.conditions import stacked_conditions
from hpc.forecasting.config import MAX_MEMBERS, ForecastRecipe
from hpc.forecasting.fitted import Fitted
from hpc.forecasting.grid import Grid
from hpc.forecasting.prior import SHELLS, Closure, Solver
from hpc.forecasting.priors import ChosenPrior, Prior
from hpc.forecasting.series import Series


class Context(NamedTuple):
    """What one round's forecast is conditioned on."""

    #: (batch, features, *space): the network's inputs.
    features: Tensor
    #: Broadcasts to (batch, horizon, channel, *space), in standardised units. None in the plain form.
    base: Tensor | None
    grid: Grid

    def with_noise(self, noise: Tensor) -> "Context":
        """The same, with (batch, noise, *space) as its last features."""
        return self._replace(features=torch.cat([self.features, noise], 1))


def member_generator(seed: int, purpose: str, place: Sequence[int], member: int) -> np.random.Generator:
    """The randomness of one member. That of the first is also that of a single forecast."""
    return generator(seed, purpose, *place, member) if member else generator(seed, purpose, *place)


class Forecaster(StandardisedModel):
    """Maps the last `history` frames of a 2D or 3D flow to the next `horizon`, and feeds them back for more.

    model = hpc.load("runs/a")
    future = model.forecast(store.read(0, 5)[None], steps=20)  # (1, 20, channel, *space)
    """

    fitted: Fitted
    #: (horizon, channel, 1, ...): the base's root mean square error, in standardised units.
    scale: Tensor
    #: (lag, channel, 1, ...): the root mean square change over 1, 2, ... frames, in standardised units.
    lag_scale: Tensor
    #: With `model.prior=true`: the solver's viscosity, and then its forcing gains.
    closure: Tensor

    def __init__(self, recipe: ForecastRecipe, data: DataDescription, fitted: Fitted, more_inputs: int = 0) -> None:
        """An objective that gives the network `more_inputs` channels puts them first."""
        super().__init__(data)
        self.recipe, self.fitted = recipe, fitted
        self.history, self.horizon, self.has_prior = recipe.model.history, recipe.model.horizon, fitted.inputs.prior
        # These describe the training data until `bind` is called.
        self.grid, self.dt, self.masked = Grid(fitted.axes), data.dt or 1.0, fitted.inputs.mask or fitted.masked
        self._transposition = data.transposition
        channels, ones = len(data.channels), [1] * self.grid.dims
        features = self.history * channels + fitted.inputs.conditions + recipe.model.noise
        if fitted.inputs.mask:
            features += self.history
        if self.has_prior:
            features += self.horizon * channels
        if self.has_prior and recipe.model.prior is True:
            self.register_buffer("closure", torch.zeros(1 + SHELLS))
        self.net = backbones.build(recipe.model, more_inputs + features, self.horizon * channels, self.grid.dims)
        if recipe.model.residual:
            self.register_buffer("scale", torch.ones(self.horizon, channels, *ones))
            self.register_buffer("lag_scale", torch.ones(max(self.history, self.horizon), channels, *ones))

    def bind(self, store: Store) -> None:
        """Takes the grid, the time step and the axis order of the store that the frames will come from."""
        series = Series(self.recipe, store)
        if len(series.channels) != len(self.mean) or series.grid.dims != self.grid.dims:
            raise InputError(f"the model forecasts {self.data.channels} in {self.grid.dims}D, unlike {store.path}")
        self.grid, self.dt, self._transposition = series.grid, store.dt or self.dt, store.meta.transposition
        self.masked = self.fitted.inputs.mask or series.masked

    @torch.no_grad()
    def forecast(
        self,
        history: Any,
        steps: int | None = None,
        seed: int = 0,
        periodic: Sequence[bool] | None = None,
        *,
        members: int | None = None,
        parameters: Mapping[str, float] | None = None,
        constants: Any = None,
    ) -> Tensor:
        """The next `steps` frames (one round's, by default) after (batch, time, channel, *space), in physical units.

        An axis counts as periodic if it was so in training and has the same length, unless `periodic` says otherwise.
        A model that was trained with parameters or constant fields needs them, as `{"re": 200}` and as
        (constant, *space). One that was trained with missing values takes them as NaN, and gives NaN where every frame
        of the history has it. With `members`, the result has one more axis in front, along which the noise differs.
        """
        frames, steps, dims = self.tensor(history), self.horizon if steps is None else steps, self.grid.dims
        if frames.ndim != 3 + dims or frames.shape[1] < self.history or frames.shape[2] != len(self.mean) or steps < 1:
            raise InputError(
                f"forecast takes (batch, time ≥ {self.history}, {len(self.mean)} channels, {', '.join('zyx'[-dims:])}) "
                f"and steps ≥ 1, not {tuple(frames.shape)} and {steps}"
            )
        if members is not None and not 1 <= members <= (MAX_MEMBERS if self.recipe.is_random else 1):
            raise InputError(
                f"members must be from 1 to {MAX_MEMBERS}, and 1 for a model that draws no noise: {members}"
            )
        if periodic is not None and len(periodic) != dims:
            raise InputError(f"periodic needs one entry for each of the {dims} axes, not {periodic}")
        frames, grid = frames[:, -self.history :], self.grid.resized(frames.shape[3:], periodic)
        if self.fitted.inputs.zeros_are_missing:
            frames = masks.zeros_as_missing(frames, self.fitted.velocity, dims)
        if (frames.isinf() if self.masked else ~frames.isfinite()).any():
            raise InputError("the history holds NaN or infinite values")
        conditions = self.tensor(self._given_conditions(grid, parameters or {}, constants))
        forecasts = []
        for member in range(members or 1):
            rounds = self.rollout(frames, conditions[None], member_generator(seed, "forecast", (), member), grid)
            forecasts.append(torch.cat(list(itertools.islice(rounds, -(-steps // self.horizon))), 1)[:, :steps])
        coming = torch.stack(forecasts) if members else forecasts[0]
        return coming.masked_fill(masks.always_missing(frames), torch.nan) if self.masked else coming

    def _given_conditions(self, grid: Grid, parameters: Mapping[str, float], constants: Any) -> np.ndarray:
        names = [scale.name for scale in self.fitted.inputs.constants]
        fields = np.empty((0, *grid.shape)) if constants is None else self.tensor(constants).cpu().numpy()
        if fields.shape != (len(names), *grid.shape):
            raise InputError(
                f"the model takes the constant fields {names} as {(len(names), *grid.shape)}, not {fields.shape}. "
                "Pass constants=store.constants(trajectory)."
            )
        return stacked_conditions(self.fitted.inputs, grid, parameters, fields)

    @torch.no_grad()
    def rollout(
        self, history: Tensor, conditions: Tensor, random: np.random.Generator, grid: Grid | None = None
    ) -> Iterator[Tensor]:
        """Yields round after round without end, each (batch, horizon, channel, *space) in physical units.

        `conditions` is (batch or 1, condition, *space). Every cell gets a value, whether or not the history has one.
        """
        grid = grid or self.grid
        frames, priors = self.standardise(history[:, -self.history :]), self.priors(len(history), grid)
        while True:
            with self.precision():
                context = self.context(frames, conditions, grid, self.prior_forecasts(frames, priors))
                if channels := self.recipe.model.noise:
                    shape, key = (len(frames), channels, *grid.shape), int(random.integers(1 << 62))
                    context = context.with_noise(normal(key, "member", (), shape, self.device))
                coming = self._constrained(self.standard(self.predict(context, random), context), frames, grid)
            del context
            frames = self.fed_back(frames, coming)
            yield self.physical(coming)

    def fed_back(self, history: Tensor, coming: Tensor) -> Tensor:
        """The next round's history. Cells that the whole of this one lacks stay missing, as they were in training."""
        if self.masked:
            coming = coming.masked_fill(masks.always_missing(history), torch.nan)
        kept = history[:, self.horizon :]
        return torch.cat([kept, coming], 1) if kept.shape[1] else coming[:, -self.history :]

    def priors(self, count: int, grid: Grid) -> list[Prior]:
        """A new prior for each sample of a batch, or none if the base is the last frame."""
        fitted = self.fitted
        if fitted.lagrangian or fitted.assimilation:
            where: dict[str, Any] = {"grid": grid, "dt": self.dt, "velocity": fitted.velocity, "device": self.device}
            return [ChosenPrior(fitted.lagrangian, fitted.assimilation, **where) for _ in range(count)]
        if fitted.solver is None:
            return []
        if not all(grid.periodic) or any(grid.stretched):
            raise InputError("this model corrects a spectral solver, so it needs a whole periodic box")
        viscosity, *forcing_gains = self.closure.tolist()
        closure = Closure(viscosity, tuple(forcing_gains))
        return [Solver(grid.spacing, self.dt, closure, fitted.solver, fitted.velocity) for _ in range(count)]

    def prior_forecasts(self, history: Tensor, priors: Sequence[Prior]) -> Tensor | None:
        """Their next round, if there are any: standardised (batch, history, ...) -> (batch, horizon, ...)."""
        if not priors:
            return None
        with torch.autocast(self.device.type, enabled=False):
            pairs = zip(priors, self.physical(self.filled(history)), strict=True)
            return self.standardise(torch.stack([prior.forecast(frames, self.horizon) for prior, frames in pairs]))

    def filled(self, standard: Tensor) -> Tensor:
        """Standardised (..., *space), with any missing value taken from its neighbours."""
        return masks.filled(standard, self.grid.dims) if self.masked else standard

    def persistence(self, history: Tensor) -> Tensor:
        """The last of (time, channel, *space) in physical units, with its gaps filled as the network's inputs are."""
        last = history[-1]
        return last.where(~last.isnan(), self.physical(self.filled(self.standardise(last)))) if self.masked else last

    def context(self, history: Tensor, conditions: Tensor, grid: Grid, solved: Tensor | None) -> Context:
        """From standardised (batch, history, channel, *space), the conditions, and any prior's forecast."""
        frames, base = self.filled(history), None
        parts = [frames]
        if self.recipe.model.residual:
            last = frames[:, -1:]
            base = last if solved is None else solved
            parts = [(frames[:, :-1] - last) / self.lag_scale[: self.history - 1].flip(0), last]
            if self.has_prior:
                parts.append((base - last) / self.lag_scale[: self.horizon])
        parts = [part.flatten(1, 2) for part in parts]
        if self.fitted.inputs.mask:
            parts.append(history.isnan().any(2).to(frames.dtype))
        if self.fitted.inputs.conditions:
            parts.append(conditions.expand(len(frames), *conditions.shape[1:]))
        return Context(torch.cat(parts, 1) if len(parts) > 1 else parts[0], base, grid)

    def working(self, standard: Tensor, context: Context) -> Tensor:
        """(batch, horizon, channel, *space), from standardised units to the network's."""
        return standard if context.base is None else (standard - context.base) / self.scale

    def standard(self, working: Tensor, context: Context) -> Tensor:
        """(batch, horizon, channel, *space), from the network's units to standardised ones."""
        return working if context.base is None else torch.addcmul(context.base, working, self.scale)

    def forward(self, inputs: Tensor, grid: Grid, *more: Tensor) -> Tensor:
        """The network's output for (batch, features, *space), as (batch, horizon, channel, *space)."""
        padded = zip(grid.periodic, self.fitted.padding, strict=True)
        wrap = [self.recipe.model.periodic and periodic and trained for periodic, trained in padded]
        axes = (self.fitted.inputs.file_axes and self._transposition) or list(range(grid.dims))
        order = np.argsort(axes).tolist()
        inputs = inputs.permute(0, 1, *(2 + axis for axis in order))
        output = backbones.call(self.net, inputs, self.horizon * len(self.mean), [wrap[axis] for axis in order], *more)
        return output.permute(0, 1, *(2 + axis for axis in axes)).unflatten(1, (self.horizon, -1))

    def regress(self, context: Context) -> Tensor:
        """The network's direct forecast, in the working space."""
        return self(context.features, context.grid)

    def predict(self, context: Context, random: np.random.Generator) -> Tensor:
        """One round's forecast, in the working space. An objective that samples or iterates does so here."""
        return self.regress(context)

    def _constrained(self, coming: Tensor, history: Tensor, grid: Grid) -> Tensor:
        """Gives a standardised forecast what every training frame had: its steady channels, and no divergence."""
        for channel in self.fitted.steady:
            coming[:, :, channel] = self.filled(history[:, -1:, channel])
        choice = self.recipe.evaluate.project
        if choice == "auto":
            as_trained = list(grid.periodic) == [axis.periodic for axis in self.fitted.axes]
            return self.project(coming, grid) if self.fitted.solenoidal and as_trained else coming
        return coming if choice == "off" else self.project(coming, grid)

    def project(self, standard: Tensor, grid: Grid) -> Tensor:
        """Standardised (batch, horizon, channel, *space), with its velocity made divergence-free."""
        velocity = self.fitted.velocity
        if not velocity:
            raise InputError("evaluate.project needs a velocity with a component along every axis")
        factors = self.fitted.solenoidal or [1.0] * grid.dims
        units = torch.stack([self.std[channel] * factor for channel, factor in zip(velocity, factors, strict=True)])
        channels = list(standard.unbind(2))
        projected = solenoidal.project(torch.stack([channels[c] for c in velocity], 2) * units, grid) / units
        for channel, component in zip(velocity, projected.unbind(2), strict=True):
            channels[channel] = component
        return torch.stack(channels, 2)
