"""Training a streaming forecaster: what is fitted to the data, and balanced windows."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from datastore.loading.cache import Loader
from hpc.engine.metadata import DataDescription
from hpc.engine.randomness import generator
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task, Weights
from hpc.streaming import losses
from hpc.streaming.config import Config
from hpc.streaming.data import Fitted, interval_sigma, is_realpde, velocity_channels
from hpc.streaming.model import Forecaster, statistics_for
from hpc.streaming.predictor import Units
from hpc.streaming.symmetry import is_symmetric, mirrored
from hpc.streaming.windows import cell_sums

#: At most this many windows, evenly spread, are validated on, and looked at for masks and symmetry.
_VALIDATION_WINDOWS, _SURVEYED_WINDOWS = 24, 32
#: A survey stops at about this many values, so that a large grid does not fill the memory.
_SURVEYED_VALUES = 4_000_000
#: About this many float32 copies of a window are alive in a step, besides the network's own values.
_WINDOW_COPIES = 30


class StreamingTask(Task[Config, Forecaster]):
    """A batch holds `window` and `target`, and the `cell_sums` of the windows up to the input as `past`."""

    def __init__(self, recipe: Config, store: Store) -> None:
        super().__init__(recipe, store)
        self._split = recipe.training_split()
        self._runs = recipe.starts(store, self._split, recipe.data.start_every)
        if short := len(store.split(self._split)) - len(self._runs):
            self.notes.append(f"{short} training run(s) are shorter than two windows, and are not used.")
        held_out = [] if recipe.data.all_runs else recipe.starts(store, "val", recipe.model.window)
        windows = [(run.start, start) for run in held_out for start in run]
        self._held_out = windows[:: max(1, math.ceil(len(windows) / _VALIDATION_WINDOWS))]
        self.validations = len(self._held_out)

    def create(self, start: FirstStart) -> Forecaster:
        recipe, store = self.recipe, self.store
        survey = self._survey()
        # The published loss, the official scores and a mask of zeros all need zero to stay zero.
        zeros = bool((survey == 0).all(-1).any())
        standardised = recipe.model.kind == "compact" and not zeros and not is_realpde(store)
        if standardised and start.parent:  # where this data allows either, the inputs keep the meaning that they had
            standardised = Fitted.model_validate(start.parent.fitted).standardised
        chosen = velocity_channels(store)
        velocity = {"channels": [store.channels[i] for i in chosen], "roles": ["vector", "vector"], "by_name": True}
        data = DataDescription.of(store).model_copy(update=velocity)
        model = Forecaster(recipe, data, Fitted(standardised=standardised, sigma=interval_sigma(store)))
        model.statistics.copy_(statistics_for(store))
        model.fitted.symmetric = recipe.data.augment and is_symmetric(model.units().working(survey))
        if recipe.data.augment and not model.fitted.symmetric:
            self.notes.append("The training flow differs from its mirror image, so it is not mirrored.")
        return model

    def _survey(self) -> Tensor:
        """Training windows from all over the split: (window, time, row, column, 2) in physical units."""
        length = self.recipe.model.window
        starts = self.store.windows(self._split, length, length)
        fitting = _SURVEYED_VALUES // (2 * length * math.prod(self.recipe.grid(self.store)))
        count = min(len(starts), _SURVEYED_WINDOWS, max(2, fitting))
        chosen = starts[np.linspace(0, len(starts) - 1, count).astype(int)].tolist()
        return torch.from_numpy(np.stack([self.recipe.read(self.store, self._read(s, length)) for s in chosen]))

    def _read(self, start: int, count: int) -> np.ndarray:
        return self.store.read(start, start + count)

    def inherit(self, model: Forecaster, parent: Weights) -> Weights:
        """The parent's network on this data's statistics. One head becomes two equal ones, the same function."""
        weights = dict(parent)
        if self.recipe.model.heads == 2:
            for name in ("weight", "bias"):
                if f"net.heads.0.{name}" in parent:
                    weights.setdefault(f"net.heads.1.{name}", parent[f"net.heads.0.{name}"].clone())
        return weights | {"statistics": statistics_for(self.store, parent.get("statistics"))}

    def estimate(self, model: Forecaster, itemsize: int) -> Cost:
        network, grid = self.recipe.model, self.recipe.grid(self.store)
        flops, values = model.net.cost([network.window, *grid] if network.kind == "fno" else grid)
        window_bytes = 4 * 2 * network.window * math.prod(grid)
        return Cost(3 * flops, {"none": values["none"] * itemsize + _WINDOW_COPIES * window_bytes})

    def prepare(self, model: Forecaster, resources: Resources) -> None:
        self._loader = Loader(self.store, self._split, resources.cache_bytes)
        origin, unit, standardised = model.units()
        self._units = Units(origin.cpu(), unit.cpu(), standardised)
        self._mirrors = self.recipe.data.augment and model.fitted.symmetric

    def _frames(self, read: Callable[[int, int], np.ndarray], first: int, start: int, earlier: int) -> Tensor:
        """The window at `start` and its target, after up to `earlier` windows of a run that begins at `first`."""
        length = self.recipe.model.window
        earlier = min(earlier, (start - first) // length) if self.recipe.model.kind == "compact" else 0
        frames = self.recipe.read(self.store, read(start - earlier * length, (earlier + 2) * length))
        return self._units.working(torch.from_numpy(frames))

    def _sample(self, frames: Tensor) -> dict[str, Tensor]:
        length = self.recipe.model.window
        seen, target = frames[:-length], frames[-length:]
        return {"window": seen[-length:], "target": target, "past": cell_sums(seen)}

    def batch(self, step: int, slots: range) -> Batch:
        samples, memory = [], self.recipe.model.memory
        for slot in slots:
            random = generator(self.recipe.seed, "sample", step, slot)
            # A run first, and then a start in it, so that long runs count no more than short ones.
            run = self._runs[random.integers(len(self._runs))]
            start = run[random.integers(len(run))]
            # Half the samples have a full memory, and the rest are as early in a trajectory.
            earlier = min(memory - 1, int(random.integers(2 * memory)))
            frames = self._frames(self._loader.window, run.start, start, earlier)
            samples.append(self._sample(mirrored(frames) if self._mirrors and random.random() < 0.5 else frames))
        return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}

    def loss(self, model: Forecaster, batch: Batch) -> dict[str, Tensor]:
        forecast, centre = model(batch["window"], batch["past"])
        if self.recipe.model.kind == "fno":
            return {"loss": losses.relative_squared_error(forecast, batch["target"])}
        return losses.official_errors(forecast, centre, batch["target"], batch["past"])

    def validate(self, model: Forecaster, item: int) -> dict[str, float]:
        first, start = self._held_out[item]
        sample = self._sample(self._frames(self._read, first, start, self.recipe.model.memory - 1))
        batch = {name: tensor[None].to(model.device) for name, tensor in sample.items()}
        return {"loss": self.loss(model, batch)["loss"].item()}
