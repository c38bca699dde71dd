"""Frames that are computed in order as they are written: simulations, forecasts and samples."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from datastore.common.atomic_io import value_digest
from datastore.convert.selection import Options, Selection
from datastore.convert.source import Layout, Region, Source
from datastore.format.shards import crop


class Computed(Source):
    """Both an origin and its source. `frames()` yields every frame in order, each (channel, *space).

    `name` and `layout.parameters` say what was asked for; a store of anything else needs --overwrite. `upstream` is a
    digest of what the frames are computed from, such as another store; when only that changes, they are computed again.
    `inputs` are the paths that the store must not replace. `constants` is (trajectory, constant, *space).
    """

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
        self.names, self.layout, self.inputs, self.upstream = [name], layout, list(inputs), upstream
        self._start, self._constants = frames, constants
        self._frames: Iterator[np.ndarray] | None = None
        #: The last frame computed, and its number. A large one is asked for once for each of its slabs.
        self._latest, self._number = np.empty(0), -1

    def fingerprint(self) -> str:
        return value_digest([self.names, self.layout.frames, self.layout.parameters])

    def open(self, scratch: Path) -> Selection:
        self._frames, self._number = None, -1
        return Selection(self, Options())

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        self._frames = self._frames or self._start()
        for row, frame in enumerate(frames.tolist()):
            while self._number < frame:
                self._latest = next(self._frames)
                self._number += 1
            out[row] = crop(self._latest, region) if region else self._latest

    def read_constants(self, trajectory: int, region: Region, out: np.ndarray) -> None:
        assert self._constants is not None
        out[...] = crop(self._constants[trajectory], region)

    def where(self, frame: int, channel: int) -> str:
        return f"{self.names[0]} blew up: frame {frame}"
