"""Training a streaming forecaster: balanced windows, and a loss for each kind of network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from datastore.loading.cache import Loader
from hpc.engine.metadata import DataDescription
from hpc.engine.randomness import generator
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task, Weights
from hpc.streaming.config import Config
from hpc.streaming.model import Forecaster
from hpc.streaming.predictor import mean_and_variance, measured, moments, variance

_VALIDATION_WINDOWS = 24
#: What a unit of each official error costs in `final`, relative to e1, near the leaderboard's scores.
_TKE_WEIGHT, _MEAN_WEIGHT = 0.16, 0.25
_CENTRE_WEIGHT = 0.1


def _relative(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|² / |b|² for each sample. A blank target says nothing, and counts as no error."""
    size = b.square().flatten(1).sum(1)
    return (a - b).square().flatten(1).sum(1) * (size > 0) / size.clamp_min(1e-30)


class StreamingTask(Task[Config, Forecaster]):
    def __init__(self, recipe: Config, store: Store) -> None:
        super().__init__(recipe, store)
        self._split = recipe.training_split()
        self._runs = recipe.starts(store, self._split, recipe.data.start_every)
        short = len(store.split(self._split)) - len(self._runs)
        self.notes = [f"{short} training run(s) are shorter than two windows, and are not used."] * bool(short)
        held_out = [] if recipe.data.all_runs else recipe.starts(store, "val", recipe.model.window)
        windows = [(run.start, start) for run in held_out for start in run]
        self._held_out = windows[:: max(1, -(-len(windows) // _VALIDATION_WINDOWS))]
        self.validations = len(self._held_out)

    def create(self, start: FirstStart) -> Forecaster:
        model, chosen = (
            Forecaster(
                self.recipe, DataDescription.of(self.store).model_copy(update={"channels": ["u", "v"], "by_name": True})
            ),
            list(map(self.store.channels.index, "uv")),
        )
        model.statistics.copy_(torch.from_numpy(np.stack(self.store.statistics() * 2)[:, chosen]))
        return model

    def inherit(self, model: Forecaster, parent: Weights) -> Weights:
        """One head becomes two equal ones, which is the same function."""
        if self.recipe.model.heads == 1:
            return parent
        return {
            name.replace("heads.0", "heads.1"): tensor for name, tensor in parent.items() if "heads.0" in name
        } | parent

    def estimate(self, model: Forecaster, itemsize: int) -> Cost:
        network, grid = self.recipe.model, self.recipe.grid(self.store)
        flops, values = model.net.cost([network.window, *grid] if network.kind == "fno" else grid)
        windows = 30 * 8 * network.window * grid[0] * grid[1]
        return Cost(3 * flops, {"none": values["none"] * itemsize + windows})

    def prepare(self, model: Forecaster, resources: Resources) -> None:
        self._loader = Loader(self.store, self._split, resources.cache_bytes)

    def _sample(self, read: Any, first: int, start: int, earlier: int) -> Batch:
        """An input window with its target, and the moments of up to `earlier` more windows before it."""
        length = self.recipe.model.window
        earlier = min(earlier, (start - first) // length) * (self.recipe.model.kind == "compact")
        frames = torch.from_numpy(self.recipe.read(self.store, read(start - earlier * length, (earlier + 2) * length)))
        return {"window": frames[-2 * length : -length], "target": frames[-length:], "past": moments(frames[:-length])}

    def batch(self, step: int, slots: range) -> Batch:
        samples = []
        for slot in slots:  # a run first, and then a start in it, so that long runs count no more than short ones
            random = generator(self.recipe.seed, "sample", step, slot)
            run, memory = self._runs[random.integers(len(self._runs))], self.recipe.model.memory
            sample = self._sample(
                self._loader.window,
                run.start,
                run[random.integers(len(run))],
                min(memory - 1, int(random.integers(2 * memory))),
            )
            if self.recipe.data.augment and random.random() < 0.5:  # the mirror image of a flow is a flow
                sample = {
                    name: x.flip(-3) * x.new_tensor([1, 1, 1, -1, 1, 1] if name == "past" else [1, -1])
                    for name, x in sample.items()
                }
            samples.append(sample)
        return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}

    def loss(self, model: Forecaster, batch: Batch) -> dict[str, Tensor]:
        (forecast, centre), target = model(batch["window"], batch["past"]), batch["target"]
        if self.recipe.model.kind == "fno":
            return {"loss": _relative(forecast, target).mean()}
        pairs = {
            "field": (forecast, target),
            "tke": (variance(forecast).sum(-1), variance(target).sum(-1)),
            "mean": (forecast.mean(1), target.mean(1)),
        }
        errors = {name: (_relative(*pair) + 1e-12).sqrt().mean() for name, pair in pairs.items()}
        # Welsch's loss gives up on outliers, and so finds the centre around which a narrow interval catches most.
        width = 0.5 * mean_and_variance(batch["past"])[1].mean((1, 2, 3)).view(-1, 1, 1, 1, 1) + 1e-20
        errors["centre"] = (measured(target) * -torch.expm1(-(centre - target).square() / (2 * width))).mean()
        loss = (
            errors["field"]
            + _TKE_WEIGHT * errors["tke"]
            + _MEAN_WEIGHT * errors["mean"]
            + _CENTRE_WEIGHT * errors["centre"]
        )
        return {"loss": loss, **errors}

    def validate(self, model: Forecaster, item: int) -> dict[str, float]:
        sample = self._sample(
            lambda start, count: self.store.read(start, start + count),
            *self._held_out[item],
            self.recipe.model.memory - 1,
        )
        batch = {name: tensor[None].to(model.statistics.device) for name, tensor in sample.items()}
        return {"loss": self.loss(model, batch)["loss"].item()}
