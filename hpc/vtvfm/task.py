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
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task, Weights
from hpc.vtvfm import objective, pairing
from hpc.vtvfm.bridge import embed
from hpc.vtvfm.config import Config, LossTerms
from hpc.vtvfm.model import Generator
from hpc.vtvfm.sampling import block_size

#: Validation takes at most this many blocks, of at most this many frames.
_VALIDATION_BLOCKS, _VALIDATION_FRAMES = 8, 256
#: For points of up to this many dimensions, a backward pass for each is cheap enough to take the exact divergence.
_EXACT_DIMENSIONS = 3
#: The mean field is taken over about this many frames.
_MEAN_FRAMES = 1000
#: Pixels go from 0..255 to -1..1.
_PIXEL_MIDDLE = 127.5
#: A deviation below this share of the mean is less than any float32 column can have, and so is rounding.
_CONSTANT = 1e-12
#: About this many float32 copies of a sample are alive in a step, besides the network's own values.
_SAMPLE_COPIES = 30
#: Paired blocks kept for the micro-batches, and the steps read ahead, that share them.
_CACHED_BLOCKS = 8
_PREVIEW_SAMPLES, _PREVIEW_STEPS = {"points": 2000, "images": 64, "snapshots": 16}, 12

#: The arrays of a batch, by the names that `objective.terms` describes.
Block = dict[str, np.ndarray]


class GeneratorTask(Task[Config, Generator]):
    """Pairs noise with data on the host, in fixed blocks of the global batch."""

    def __init__(self, recipe: Config, store: Store) -> None:
        super().__init__(recipe, store)
        self._data = DataDescription.of(store)
        self._frames = store.windows("train", 1)
        self._labels = store.per_frame("label") if recipe.model.conditional else None
        self._jitter = recipe.jitter(store)
        if self._jitter:
            self.notes.append(f"Points get a jitter of {self._jitter} standard deviations.")
        if store.space:
            self.recomputations = ("none", "norms", "blocks")
        # The loss is only watched: the last weights are kept, so the test split may stand in for val.
        self._watched = next(name for name in ("val", "test", "train") if store.meta.splits.get(name))
        self._held_out = generator(0, "held out").permutation(store.windows(self._watched, 1))
        self._size = min(block_size(self._data), _VALIDATION_FRAMES)
        self.validations = min(_VALIDATION_BLOCKS, math.ceil(len(self._held_out) / self._size))
        self._block = lru_cache(maxsize=_CACHED_BLOCKS)(self._training_block)

    def create(self, start: FirstStart) -> Generator:
        model, statistics = Generator(self.recipe, self._data), self.store.meta.statistics
        assert statistics is not None  # the recipe has refused a store without training frames
        mean, std = np.array(statistics.mean), np.array(statistics.std)
        if self.store.kind == "images":
            mean[:] = std[:] = _PIXEL_MIDDLE
        if model.observed:  # † the time scale is the one that gives the tangent unit size; it is not centred
            mean[-1], std[-1] = 0, math.hypot(mean[-1], std[-1])
        # With a deviation of zero, a constant channel's samples are its mean, whatever the network does.
        model.set_statistics(mean, np.where(std > _CONSTANT * abs(mean), std, 0))
        if any(self.store.periodic):
            frames = self._frames[:: math.ceil(len(self._frames) / _MEAN_FRAMES)].tolist()
            total = sum(self.store.read(frame, frame + 1).astype(np.float64) for frame in frames)
            field = _standardised(np.asarray(total) / len(frames), *model.statistics())
            model.mean_field.copy_(torch.from_numpy(field[0, : model.shape[0]]))
        return model

    def inherit(self, model: Generator, parent: Weights) -> Weights:
        """The parent's network, with the statistics and the mean field of this data."""
        return parent | {name: buffer.clone() for name, buffer in model.named_buffers(recurse=False)}

    def estimate(self, model: Generator, itemsize: int) -> Cost:
        terms, passes = self.recipe.objective, 1.0
        if terms.weights().keys() & {"va", "xv"}:
            passes += 1
        if "adm" in terms.weights():  # a forward pass, and a backward pass that is itself differentiated
            passes += 3 / terms.probe_every
        flops, values = model.net.cost(self.store.space)
        states = 4 * _SAMPLE_COPIES * math.prod(model.shape)
        return Cost(3 * passes * flops, {kind: passes * count * itemsize + states for kind, count in values.items()})

    def set_recomputation(self, model: Generator, kind: str) -> None:
        model.net.recompute = kind  # type: ignore[assignment]

    def prepare(self, model: Generator, resources: Resources) -> None:
        self._statistics, self._observed = model.statistics(), model.observed
        for_validation = resources.cache_bytes // 8
        self._loaders = {self._watched: Loader(self.store, self._watched, for_validation)}
        self._loaders["train"] = Loader(self.store, "train", resources.cache_bytes - for_validation)

    def batch(self, step: int, slots: range) -> Batch:
        size, every, total = self.recipe.bridge.block, self.recipe.objective.probe_every, self.recipe.train.batch
        blocks = [self._block(step, index) for index in range(slots.start // size, (slots.stop - 1) // size + 1)]
        rows = slice(slots.start % size, slots.start % size + len(slots))
        batch: Batch = {}
        for name, first in blocks[0].items():
            joined = first if len(blocks) == 1 else np.concatenate([block[name] for block in blocks])
            batch[name] = torch.from_numpy(joined[rows])
        # L_adm takes every n-th slot of the global batch, each of which stands for the slots up to the next.
        batch["probed"] = slice(-slots.start % every, None, every)
        batch["probe_weight"] = total / math.ceil(total / every)
        return batch

    def _training_block(self, step: int, index: int) -> Block:
        """A fixed block of the global batch. Every rank that has a slot in it pairs all of it, in the same way."""
        recipe, batch = self.recipe, self.recipe.train.batch
        slots = range(batch)[index * recipe.bridge.block :][: recipe.bridge.block]
        frames = self._frames[shuffled(recipe.seed, step, slots, batch, len(self._frames))]
        random = generator(recipe.seed, "block", step, index)
        block = self._paired("train", frames, random)
        if "adm" in recipe.objective.weights() and (self.store.space or block["x0"][0].size > _EXACT_DIMENSIONS):
            block["probe"] = random.integers(2, size=block["x0"].shape, dtype=np.int8) * np.float32(2) - 1
        return block

    def _paired(self, split: str, frames: np.ndarray, random: np.random.Generator) -> Block:
        bridge, count = self.recipe.bridge, len(frames)
        data = _standardised(self._loaders[split].items(frames), *self._statistics)
        if self.recipe.data.flip:
            flipped = random.random(count) < 0.5
            data[flipped] = data[flipped][..., ::-1]
        if self._jitter:
            data += self._jitter * random.standard_normal(data.shape, np.float32)
        x1, v1 = (data[:, :-1], data[:, -1:]) if self._observed else (data, None)
        x0, v0 = random.standard_normal((2, *x1.shape), np.float32)
        v0 *= bridge.sigma_v
        embedded = embed(x0, v0, x1, v1, bridge.duration)
        sources, targets = (np.hstack([part.reshape(count, -1) for part in parts]) for parts in embedded)
        labels = np.zeros(count, np.int64) if self._labels is None else self._labels[frames].astype(np.int64)
        chosen, uniform = np.empty(count, np.int64), random.random(count)
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            partners = pairing.partners(sources[rows], targets[rows], bridge.pairing, bridge.epsilon, uniform[rows])
            chosen[rows] = rows[partners]
        block = {"x0": x0, "v0": v0, "x1": x1[chosen], "t": bridge.duration * random.random(count, np.float32)}
        if v1 is not None:
            block["v1"] = v1[chosen]
        if self._labels is not None:
            block["label"] = labels
        return block

    def loss(self, model: Generator, batch: Batch) -> dict[str, Tensor]:
        return objective.terms(model, batch, self.recipe.objective, self.recipe.bridge.duration)

    def validate(self, model: Generator, item: int) -> dict[str, float]:
        """L_acc on a block of frames, with the same noise at every validation."""
        frames = self._held_out[item * self._size :][: self._size]
        block = self._paired(self._watched, frames, generator(0, "validation", item))
        batch = {name: torch.from_numpy(values).to(model.device) for name, values in block.items()}
        found = objective.terms(model, batch, LossTerms(preset="acc"), self.recipe.bridge.duration)
        return {f"{self._watched}_acc": found["acc"].item()}

    def preview(self, model: Generator, path: Path) -> None:
        from hpc.vtvfm.figures import picture

        samples = model.sample(_PREVIEW_SAMPLES[self.store.kind], sampler="multistep", steps=_PREVIEW_STEPS, label=None)
        with replacing(path) as scratch:
            scratch.write_bytes(picture(samples))


def _standardised(values: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """(sample, channel, *space) in standard deviations from the mean. A constant channel is zero."""
    return (values - mean) / np.where(std > 0, std, np.inf)
