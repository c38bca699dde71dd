"""Frames that are computed in order as they are written: simulations, forecasts and samples."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from datastore.common.atomic_io import value_digest
from datastore.convert.selection import Options, Selection
from datastore.convert.source import Layout, Region, Source


class Computed(Source):
    """Both an origin and its source. `layout.parameters` must determine the values."""

    sequential = True

    def __init__(
        self,
        name: str,
        layout: Layout,
        frames: Callable[[], Iterator[np.ndarray]],
        *,
        inputs: Sequence[Path] = (),
        upstream: str | None = None,
        constants: np.ndarray | None = None,
    ) -> None:
        self.inputs, self.upstream, self._constants = list(inputs), upstream, constants
        self.names, self.layout, self._start = [name], layout, frames
        self._frames: Iterator[np.ndarray] | None = None
        self._next = 0

    def fingerprint(self) -> str:
        return value_digest([self.names, self.layout.frames, self.layout.parameters])

    def open(self, scratch: Path) -> Selection:
        return Selection(self, Options())

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        """`frames` are consecutive, since nothing is selected from them."""
        self._frames = self._frames or self._start()
        skipped, self._next = frames[0] - self._next, frames[-1] + 1
        for row, values in zip(range(len(out)), islice(self._frames, skipped, skipped + len(out)), strict=True):
            out[row] = values

    def read_constants(self, trajectory: int, region: Region, out: np.ndarray) -> None:
        assert self._constants is not None
        out[...] = self._constants[(trajectory, slice(None), *region)]

    def where(self, frame: int, channel: int) -> str:
        return f"{self.names[0]} blew up: frame {frame}"
