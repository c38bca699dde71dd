"""Frames that are computed in order as they are written: simulations, forecasts and samples."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from datastore.durable import value_digest
from datastore.selection import Options, Selection
from datastore.source import Layout, Region, Source


class Computed(Source):
    """Both an origin and its source. `layout.parameters` must determine the values.

    Continuing an interrupted store computes the frames that it already has again, to get past them.
    """

    sequential = True

    def __init__(self, name: str, layout: Layout, frames: Callable[[], Iterator[np.ndarray]]) -> None:
        self.names, self.layout, self._start = [name], layout, frames
        self._frames: Iterator[tuple[int, np.ndarray]] | None = None

    def fingerprint(self) -> str:
        return value_digest([self.names, self.layout.frames, self.layout.parameters])

    def open(self, scratch: Path) -> Selection:
        return Selection(self, Options())

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        self._frames = self._frames or enumerate(self._start())
        for row, wanted in enumerate(frames):
            out[row] = next(values for frame, values in self._frames if frame == wanted)

    def where(self, frame: int, channel: int) -> str:
        return f"{self.names[0]} blew up: frame {frame}"
