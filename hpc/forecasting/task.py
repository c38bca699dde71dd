"""Training a forecaster: its first start, its batches, its loss and its validation."""

import math
from abc import abstractmethod
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from datastore.physics.navier_stokes import SOLVER_BYTES_PER_POINT
from hpc.engine.metadata import DataDescription
from hpc.engine.noise import normal
from hpc.engine.randomness import generator
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task, Weights
from hpc.forecasting import backbones, scores
from hpc.forecasting.config import ForecastRecipe
from hpc.forecasting.fitted import Fitted
from hpc.forecasting.fitting import Fitter
from hpc.forecasting.interpolation import extended_shape
from hpc.forecasting.model import Context, Forecaster, member_generator
from hpc.forecasting.objectives import Example, Loss
from hpc.forecasting.prior import FINER
from hpc.forecasting.series import Series, spread
from hpc.forecasting.windows import Sample, Windows
from hpc.nets.gated import GatedNet
from hpc.nets.norm import Norm
from hpc.nets.unet import UNet

RecipeT = TypeVar("RecipeT", bound=ForecastRecipe)
ModelT = TypeVar("ModelT", bound=Forecaster)

_VALIDATION_WINDOWS = 32
#: Without gradients, a built-in network's peak holds about this many fields of its first level's width.
_INFERENCE_WIDTHS = 14


class ForecastTask(Task[RecipeT, ModelT], Generic[RecipeT, ModelT]):
    """Regression on the next frames. A subclass gives `build`, and may replace `objective`."""

    best: str | None = "standardised_mse"

    def __init__(self, recipe: RecipeT, store: Store) -> None:
        super().__init__(recipe, store)
        self.series, self.forecast_loss = Series(recipe, store), Loss(recipe.train.loss)
        shape = [min(n, recipe.data.crop or n) for n in self.series.grid.shape]
        periodic = [axis.periodic and axis.size == n for axis, n in zip(store.meta.axes, shape, strict=True)]
        #: The grid of a training sample.
        self.crop = self.series.grid.resized(shape, periodic)
        if recipe.train.loss == "crps":
            self.best = "standardised_crps"
        if recipe.model.network in backbones.BUILT_IN:
            self.recomputations = ("none", "norms", "blocks")
        #: Each training window's first frame to be forecast.
        self.targets = recipe.first_targets(store, "train", recipe.data.rounds)
        self._held_out: list[int] = []
        if "val" in store.meta.splits:
            self._held_out = spread(recipe.first_targets(store, "val", 1, recipe.model.horizon), _VALIDATION_WINDOWS)
        self.validations = len(self._held_out)
        if not self.validations:
            self.notes.append(
                "The val split holds no whole window, so there is no validation and the last weights are kept."
            )

    @abstractmethod
    def build(self, data: DataDescription, fitted: Fitted) -> ModelT:
        """A model with new weights."""

    def create(self, start: FirstStart) -> ModelT:
        fit = Fitter(self.recipe, self.series, self.crop, start).fit()
        self.notes += fit.notes
        model = self.build(self.series.description(), fit.fitted)
        for name, values in fit.buffers.items():
            model.get_buffer(name).copy_(values)
        return model

    def inherit(self, model: ModelT, parent: Weights) -> Weights:
        """The parent's network, with the buffers that `create` has chosen for this data."""
        return parent | {name: buffer for name, buffer in model.named_buffers(recurse=False) if name in parent}

    def prepare(self, model: ModelT, resources: Resources) -> None:
        if model.fitted.version_1:
            self.best = "mse"
        for module in model.modules():
            if self.recipe.engine.compile and isinstance(module, Norm):
                module.fuse()
        self._windows = Windows(model, self.series, self.crop, self.targets, resources)

    def set_recomputation(self, model: ModelT, kind: str) -> None:
        if isinstance(model.net, UNet | GatedNet):
            model.net.recompute = kind  # type: ignore[assignment]

    def estimate(self, model: ModelT, itemsize: int) -> Cost | None:
        if not isinstance(model.net, UNet | GatedNet) or self.recipe.model.network not in backbones.BUILT_IN:
            return None
        flops, values = model.net.cost(self.crop.shape)
        points, frame = math.prod(self.series.grid.shape), 4 * len(self.series.channels)
        grid, members = self.series.grid, self.forecast_loss.members
        solved_points = FINER**grid.dims * math.prod(extended_shape(grid.shape, grid.periodic))
        solver = SOLVER_BYTES_PER_POINT * solved_points if model.fitted.prior_name == "solver" else 0
        # The windows that are read ahead, and the float32 copies on the way in and out.
        frames = 4 * (model.history + self.recipe.data.rounds * model.horizon) + 6 * model.horizon
        fields = frames * frame * math.prod(self.crop.shape)
        width = self.recipe.model.width * self.recipe.model.multipliers[0]
        validation = points * (_INFERENCE_WIDTHS * width * itemsize + 4 * (model.history + model.horizon) * frame)
        memory = {kind: members * (count * itemsize + fields) + solver for kind, count in values.items()}
        return Cost(3 * members * flops, memory, validation + solver if self.validations else 0)

    def batch(self, step: int, slots: range) -> Batch:
        # Drawn once per step, so that every sample of a step is as long as the others.
        rounds = generator(self.recipe.seed, "rounds", step).integers(self.recipe.data.rounds).item() + 1
        return self.gather(self._windows.draw(step, slots), rounds)

    def largest_batch(self, samples: int) -> Batch:
        return self.gather(self._windows.draw(0, range(samples)), self.recipe.data.rounds)

    def gather(self, samples: list[Sample], rounds: int) -> Batch:
        """The batch of these samples. An objective may add what it draws for each."""
        return {"samples": samples, **self._windows.read(samples, rounds)}

    def loss(self, model: ModelT, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            example = self._example(model, batch)
        return {"loss": self.objective(model, example, batch)}

    def objective(self, model: ModelT, example: Example, batch: Batch) -> Tensor:
        """The loss of a batch."""
        return self.forecast_loss(model, model.regress(example.context), example)

    def _example(self, model: ModelT, batch: Batch) -> Example:
        """Applies each sample's symmetry, and repeats the batch for each member that the loss compares.

        A window of several rounds starts with the model's own forecasts. Its priors then keep their state from round to
        round, as they do in a forecast, so none is taken from the cache.
        """
        window, conditions, solved, samples = (
            batch["window"],
            batch["conditions"],
            batch.get("solved"),
            batch["samples"],
        )
        rounds, members = (window.shape[1] - model.history) // model.horizon, self.forecast_loss.members
        if solved is None and model.fitted.prior_name and rounds == 1:
            solved = torch.stack([self._windows.solved(model, sample) for sample in samples])
        if augmenter := self._windows.augmenter:
            moves = [sample.move for sample in samples]
            window = torch.stack(list(map(augmenter.apply, window, moves)))
            stretched = model.fitted.inputs.stretched
            conditions = torch.stack(
                [m.conditions(fields, stretched) for fields, m in zip(conditions, moves, strict=True)]
            )
            if solved is not None:
                solved = torch.stack(list(map(augmenter.apply, solved, moves)))
        if members > 1:
            window, conditions = torch.cat([window] * members), torch.cat([conditions] * members)
            solved = None if solved is None else torch.cat([solved] * members)
        history, truth = window[:, : model.history], window[:, -model.horizon :]
        priors = model.priors(len(history), self.crop) if rounds > 1 else []
        for index in range(rounds):
            solved = model.prior_forecasts(history, priors) if priors else solved
            context = self._with_noise(model.context(history, conditions, self.crop, solved), samples, index)
            if index < rounds - 1:
                history = model.fed_back(history, model.standard(model.regress(context), context))
        # Autocast keeps the 16-bit weights that it made here without gradients, and would train on them.
        torch.clear_autocast_cache()
        return Example(context, model.filled(truth), ~truth.isnan() if model.masked else None)

    def _with_noise(self, context: Context, samples: list[Sample], round_index: int) -> Context:
        if not self.recipe.model.noise:
            return context
        shape, device = (self.recipe.model.noise, *self.crop.shape), context.features.device
        places = [(s.step, s.slot, round_index, m) for m in range(self.forecast_loss.members) for s in samples]
        return context.with_noise(torch.stack([normal(self.recipe.seed, "member", p, shape, device) for p in places]))

    def validate(self, model: ModelT, item: int) -> dict[str, float]:
        """One round on whole held-out frames. No score depends on the units, but version 1's `mse`."""
        target, series = self._held_out[item], self.series
        window = model.tensor(series.read(target - model.history, model.history + model.horizon))
        history, truth = window[: model.history], window[model.history :]
        conditions = model.tensor(series.conditions(model.fitted.inputs, self.store.trajectory_of(target)))
        members = []
        for member in range(self.forecast_loss.members):
            random = member_generator(self.recipe.seed, "validation", [item], member)
            members.append(next(model.rollout(history[None], conditions[None], random, series.grid))[0])
        errors = scores.Errors.of(torch.stack(members).mean(0), truth, model.std)
        persistence = scores.Errors.of(model.persistence(history).expand_as(truth), truth, model.std)
        variance = np.square(model.statistics()[1].ravel(), dtype=np.float64)
        found = {
            "vrmse": errors.overall(errors.vrmse, errors.frames),
            "persistence_vrmse": errors.overall(persistence.vrmse, errors.frames),
            "standardised_mse": errors.overall(errors.mse / variance, errors.valid),
        }
        if len(members) > 1:
            crps = np.array(scores.ensemble_scores(members, truth)["crps"])
            found["standardised_crps"] = errors.overall(crps / np.sqrt(variance), errors.valid)
        return found | {"mse": errors.overall(errors.mse, errors.valid)} if model.fitted.version_1 else found
