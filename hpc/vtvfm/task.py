"""Training VTV-FM: paired batches, the objective, held-out loss and previews."""

import math
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from datastore.common.atomic_io import replacing
from datastore.loading.cache import Loader
from hpc.engine.metadata import DataDescription
from hpc.engine.randomness import generator, shuffled
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task
from hpc.vtvfm import objective, pairing
from hpc.vtvfm.bridge import embed
from hpc.vtvfm.config import Config, Objective
from hpc.vtvfm.drawing import block_size
from hpc.vtvfm.model import Generator

_VALIDATION_BLOCKS = 8
_EXACT_DIMENSIONS = 3
_MEAN_FRAMES = 1000


class GeneratorTask(Task[Config, Generator]):
    def __init__(self, recipe: Config, store: Store) -> None:
        super().__init__(recipe, store)
        self.recomputations = ("none", "norms", "blocks") if store.space else ("none",)
        self._frames = store.windows("train", 1)
        self._labels = store.per_frame("label") if recipe.model.conditional else None
        self._jitter = recipe.jitter(store)
        self.notes += [f"Points get a jitter of {self._jitter} standard deviations."] * bool(self._jitter)
        # The loss is only watched: the last weights are kept, so the test split may stand in for val.
        self._watched = next(name for name in ("val", "test", "train") if store.attrs["splits"].get(name))
        self._held_out = generator(0, "held out").permutation(store.windows(self._watched, 1))
        self._size = min(block_size(DataDescription.of(store)), 256)
        self.validations = min(_VALIDATION_BLOCKS, -(-len(self._held_out) // self._size))
        self._training_block = lru_cache(maxsize=8)(self._training_block)  # type: ignore[method-assign]

    def create(self, start: FirstStart) -> Generator:
        model, (mean, std) = Generator(self.recipe, DataDescription.of(self.store)), self.store.statistics()
        if self.store.kind == "images":
            mean = std = np.full_like(mean, 127.5)
        if model.observed:  # † the time scale is the one that gives the tangent unit size; it is not centred
            mean[-1], std[-1] = 0, math.hypot(mean[-1], std[-1])
        model.set_statistics(mean, std)
        if any(self.store.periodic):
            frames = self._frames[:: -(-len(self._frames) // _MEAN_FRAMES)].tolist()
            total = sum(model.tensor(self.store.read(frame, frame + 1)[0]) for frame in frames)
            model.usual.copy_(model.standardise(model.tensor(total) / len(frames))[: len(model.usual)])
        return model

    def estimate(self, model: Generator, itemsize: int) -> Cost:
        weights = self.recipe.objective.weights()
        passes = 1 + ("va" in weights or "xv" in weights) + 3 * ("adm" in weights) / self.recipe.objective.probe_every
        flops, values = model.net.cost(self.store.space)
        states = 4 * 30 * math.prod(model.shape)
        return Cost(3 * passes * flops, {kind: passes * count * itemsize + states for kind, count in values.items()})

    def set_recomputation(self, model: Generator, kind: str) -> None:
        model.net.recompute = kind  # type: ignore[assignment]

    def prepare(self, model: Generator, resources: Resources) -> None:
        self._statistics, self._observed = model.statistics(), model.observed
        self._loaders = {self._watched: Loader(self.store, self._watched, resources.cache_bytes // 8)}
        self._loaders["train"] = Loader(self.store, "train", resources.cache_bytes * 7 // 8)

    def batch(self, step: int, slots: range) -> Batch:
        size = self.recipe.bridge.block
        blocks = [
            self._training_block(step, index) for index in range(slots.start // size, (slots.stop - 1) // size + 1)
        ]
        joined = (
            blocks[0] if len(blocks) == 1 else {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}
        )
        return {name: torch.from_numpy(values[slots.start % size :][: len(slots)]) for name, values in joined.items()}

    def _training_block(self, step: int, index: int) -> dict[str, np.ndarray]:
        """A fixed block of the global batch. Every rank that has a slot in it pairs all of it, in the same way."""
        recipe, batch, every = self.recipe, self.recipe.train.batch, self.recipe.objective.probe_every
        slots = range(batch)[index * recipe.bridge.block :][: recipe.bridge.block]
        frames = self._frames[shuffled(recipe.seed, step, slots, batch, len(self._frames))]
        random = generator(recipe.seed, "block", step, index)
        block = self._paired("train", frames, random)
        if "adm" in recipe.objective.weights():
            block["probe_weight"] = (np.array(slots) % every == 0) * np.float32(batch / -(-batch // every))
            if block["x0"][0].size > _EXACT_DIMENSIONS or self.store.space:
                block["probe"] = random.integers(2, size=block["x0"].shape, dtype=np.int8) * np.float32(2) - 1
        return block

    def _paired(self, split: str, frames: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
        bridge, count = self.recipe.bridge, len(frames)
        data = (self._loaders[split].items(frames) - self._statistics[0]) / self._statistics[1]
        if self.recipe.data.flip:
            flipped = random.random(count) < 0.5
            data[flipped] = data[flipped][..., ::-1]
        if self._jitter:
            data += self._jitter * random.standard_normal(data.shape, np.float32)
        x1, v1 = (data[:, :-1], data[:, -1:]) if self._observed else (data, None)
        x0, v0 = random.standard_normal((2, *x1.shape), np.float32)
        v0 *= bridge.sigma_v
        sources, targets = (
            np.hstack([p.reshape(count, -1) for p in parts]) for parts in embed(x0, v0, x1, v1, bridge.duration)
        )
        labels = np.zeros(count, np.int64) if self._labels is None else self._labels[frames].astype(np.int64)
        chosen, uniform = np.empty(count, np.int64), random.random(count)
        for rows in (np.flatnonzero(labels == label) for label in np.unique(labels)):
            chosen[rows] = rows[
                pairing.partners(sources[rows], targets[rows], bridge.pairing, bridge.epsilon, uniform[rows])
            ]
        block = {"x0": x0, "v0": v0, "x1": x1[chosen], "t": bridge.duration * random.random(count, np.float32)}
        return block | ({} if v1 is None else {"v1": v1[chosen]}) | ({} if self._labels is None else {"label": labels})

    def loss(self, model: Generator, batch: Batch) -> dict[str, Tensor]:
        return objective.terms(model, batch, self.recipe.objective, self.recipe.bridge.duration)

    def validate(self, model: Generator, item: int) -> dict[str, float]:
        """L_acc on a block of frames, with the same noise at every validation."""
        block = self._paired(
            self._watched, self._held_out[item * self._size :][: self._size], generator(0, "validation", item)
        )
        batch = {name: torch.from_numpy(values).to(model.mean.device) for name, values in block.items()}
        found = objective.terms(model, batch, Objective(preset="acc"), self.recipe.bridge.duration)
        return {f"{self._watched}_acc": found["acc"].item()}

    def preview(self, model: Generator, path: Path) -> None:
        from hpc.vtvfm.figures import pictures

        count = {"points": 2000, "images": 64, "snapshots": 16}[self.store.kind]
        with replacing(path) as scratch:
            scratch.write_bytes(pictures(model.sample(count, sampler="multistep", steps=12, label=None))[""])
