"""Samples in fixed blocks, so that sample i is the same however many are drawn, and by however many ranks."""

import math
from typing import Protocol

import numpy as np

from datastore import InputError
from datastore.convert.source import Layout
from hpc.engine.metadata import DataDescription
from hpc.vtvfm.config import Config, Evaluate

#: A block is this many points, or as many fields as make about this many values, up to an 8×8 grid of pictures.
#: They are part of what a seed means: changing one changes the samples.
_BLOCK_POINTS, _BLOCK_VALUES, _BLOCK_FIELDS = 2000, 200_000, 64


class BlockSource(Protocol):
    """A model, as a Sampler sees it."""

    def block(self, index: int, count: int, settings: Evaluate, labels: np.ndarray | None) -> tuple[np.ndarray, int]:
        """The first `count` samples of a block, and the network calls made."""


def state_shape(data: DataDescription) -> tuple[int, ...]:
    """(channel, *space) of one sample. A tangent is not part of it."""
    return (len(data.roles) - data.roles.count("tangent"), *data.space)


def block_size(data: DataDescription) -> int:
    """The number of samples in a block."""
    if data.kind == "points":
        return _BLOCK_POINTS
    return max(1, min(_BLOCK_FIELDS, _BLOCK_VALUES // math.prod(state_shape(data))))


class Sampler:
    """Draws `count` samples, block by block, with the recipe's settings unless it is given others."""

    def __init__(self, recipe: Config, data: DataDescription, count: int, settings: Evaluate | None = None) -> None:
        self._data, self._count, self._size = data, count, block_size(data)
        self._settings = settings or recipe.evaluate
        self._classes = (data.classes or []) if recipe.model.conditional else []
        self.blocks = math.ceil(count / self._size)
        #: The network calls made for each block drawn.
        self.calls: list[int] = []
        if self._settings.sampler == "all" or count < 1:
            raise InputError("sampling takes one sampler and at least one sample; sampler=all is for `evaluate`")
        if (label := self._settings.label) is not None and label >= len(self._classes):
            raise InputError(f"label={label}: the model has {len(self._classes) or 'no'} classes")

    def _labels(self, start: int, stop: int) -> np.ndarray | None:
        """Those of samples start..stop: the classes in turn, unless one was asked for."""
        if not self._classes:
            return None
        label = self._settings.label
        return np.arange(start, stop) % len(self._classes) if label is None else np.full(stop - start, label)

    def layout(self) -> Layout:
        """The description of a store of the samples."""
        data, settings, (channels, *space) = self._data, self._settings, state_shape(self._data)
        layout = Layout("samples", data.kind, self._count, data.channels[:channels], tuple(space))
        layout.spacing = data.spacing
        layout.dtype = "uint8" if data.kind == "images" else "float32"
        layout.periods = [n if wraps else None for n, wraps in zip(space, data.periodic, strict=True)]
        if (labels := self._labels(0, self._count)) is not None:
            layout.label, layout.classes = labels.astype(np.int32), self._classes
        if settings.sampler == "dopri5":
            layout.parameters = settings.model_dump(include={"sampler", "seed", "label", "tolerance"})
        else:
            layout.parameters = settings.model_dump(include={"sampler", "seed", "label", "steps"})
            layout.parameters["calls"] = settings.steps * (2 if settings.sampler in ("heun", "verlet") else 1)
        return layout

    def draw(self, model: BlockSource, block: int) -> np.ndarray:
        """One block, as (sample, channel, *space) in physical units."""
        start = block * self._size
        labels = self._labels(start, start + self._size)
        samples, calls = model.block(block, min(self._size, self._count - start), self._settings, labels)
        self.calls.append(calls)
        return samples
