"""Samples in fixed blocks, so that sample i is the same however many are drawn, and by however many ranks."""

import math
from typing import Any

import numpy as np

from datastore import InputError
from datastore.convert.source import Layout
from hpc.engine.metadata import DataDescription
from hpc.vtvfm.config import Config

_BLOCK_VALUES = 200_000


def state_shape(data: DataDescription) -> tuple[int, ...]:
    return (sum(role != "tangent" for role in data.roles), *data.space)


def block_size(data: DataDescription) -> int:
    return 2000 if data.kind == "points" else max(1, min(64, _BLOCK_VALUES // math.prod(state_shape(data))))


class Drawer:
    def __init__(self, recipe: Config, data: DataDescription, count: int, sampler: str | None = None) -> None:
        self._recipe, self._data, self._count, self._size = recipe, data, count, block_size(data)
        self._sampler, label = sampler or recipe.evaluate.sampler, recipe.evaluate.label
        self.blocks = -(-count // self._size)
        #: The network calls made for each block drawn.
        self.calls: list[int] = []
        if self._sampler == "all" or count < 1:
            raise InputError("sampling takes one sampler and at least one sample; sampler=all is for `evaluate`")
        if label is not None and not (recipe.model.conditional and label < len(data.classes or ())):
            raise InputError(
                f"label={label}: the model has {len(data.classes or ()) if recipe.model.conditional else 'no'} classes"
            )

    def _labels(self, start: int, stop: int) -> np.ndarray | None:
        if not self._recipe.model.conditional:
            return None
        label = self._recipe.evaluate.label
        return np.arange(start, stop) % len(self._data.classes or ()) if label is None else np.full(stop - start, label)

    def layout(self) -> Layout:
        data, (channels, *space), settings = self._data, state_shape(self._data), self._recipe.evaluate
        layout = Layout("samples", data.kind, self._count, data.channels[:channels], tuple(space), spacing=data.spacing)
        layout.dtype = "uint8" if data.kind == "images" else "float32"
        layout.periods = [n if wraps else None for n, wraps in zip(space, data.periodic, strict=True)]
        if (labels := self._labels(0, self._count)) is not None:
            layout.label, layout.classes = labels.astype(np.int32), data.classes
        layout.parameters = settings.model_dump(
            include={"sampler", "seed", "label", "tolerance" if self._sampler == "dopri5" else "steps"}
        )
        if self._sampler != "dopri5":
            layout.parameters["calls"] = settings.steps * (1 + (self._sampler in ("heun", "verlet")))
        return layout

    def draw(self, model: Any, block: int) -> np.ndarray:
        start = block * self._size
        labels = self._labels(start, start + self._size)
        samples, calls = model.block(block, min(self._size, self._count - start), self._sampler, labels)
        self.calls.append(calls)
        return samples.cpu().numpy()
