"""The streaming recipe. docs/streaming.md describes each field."""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine.config import Recipe

#: The competition's constant for the width of an interval, in m/s.
SIGMA = 0.0563870259
_PADDING = 6


class Network(Settings):
    kind: Literal["fno", "compact"] = "compact"
    window: int = Field(20, ge=2)
    width: int = Field(64, ge=2, multiple_of=2)
    #: For the FNO.
    modes: list[PositiveInt] = Field(default=[4, 12, 16], min_length=3, max_length=3)
    layers: PositiveInt = 4
    hidden: PositiveInt = 128
    heads: Literal[1, 2] = 1
    #: For the compact network.
    multipliers: list[PositiveInt] = Field(default=[1, 1, 2], min_length=1, max_length=8)
    memory: PositiveInt = 12


class Data(Settings):
    stride: PositiveInt = 2
    grid: list[PositiveInt] | None = Field(None, min_length=2, max_length=2)
    start_every: PositiveInt = 1
    all_runs: bool = False
    augment: bool = False


class Scoring(Settings):
    sigma: PositiveFloat = SIGMA
    probe_rows: list[NonNegativeInt] | None = Field(None, min_length=1)
    probe_columns: list[NonNegativeInt] | None = Field(None, min_length=1)

    def probes(self, rows: int, columns: int) -> tuple[list[int], list[int]]:
        """The official probes of the 32×64 grid, moved in proportion on any other."""
        chosen = self.probe_rows or [r * rows // 32 for r in range(8, 25, 2)]
        across = self.probe_columns or [c * columns // 64 for c in (13, 21, 29, 37)]
        if max(chosen) >= rows or max(across) >= columns:
            raise InputError(f"the probes at rows {chosen} and columns {across} leave the {rows}×{columns} grid")
        return chosen, across


class Evaluate(Scoring):
    adapter: Literal["none", "e033", "last_layer", "whole_model", "calibrated"] = "calibrated"
    lr: PositiveFloat = 1e-4
    blend: bool = True
    rescale: NonNegativeFloat = 0.65
    trajectories: list[str] = Field(default=[])


class Config(Recipe):
    model: Network = Network()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    def training_split(self) -> str:
        return "all" if self.data.all_runs else "train"

    def grid(self, store: Store) -> list[int]:
        """The rows and columns that the model sees, after checking that the store suits it."""
        if store.kind != "runs" or not {"u", "v"} <= set(store.channels):
            raise InputError(f"{store.path} holds {store.kind} of {store.channels}; streaming takes runs of u and v")
        grid, network = [-(-n // self.data.stride) for n in store.space], self.model
        if min(grid) < 2 or grid != (self.data.grid or grid):
            raise InputError(
                f"{store.path} gives a grid of {grid} at data.stride={self.data.stride}, "
                f"not {self.data.grid or '2×2 or more'}"
            )
        room = [(network.window + _PADDING) // 2, (grid[0] + _PADDING) // 2, (grid[1] + _PADDING) // 2 + 1]
        if network.kind == "fno" and np.greater(network.modes, room).any():
            raise InputError(f"model.modes={network.modes}: this window and grid have room for {room}")
        return grid

    def read(self, store: Store, values: np.ndarray) -> np.ndarray:
        """A store's frames as the model takes them: (time, row, column, u and v)."""
        thinned = values[:, :, :: self.data.stride, :: self.data.stride]
        return np.stack([thinned[:, store.channels.index(name)] for name in "uv"], -1)

    def starts(self, store: Store, split: str, every: int) -> list[range]:
        """For each run of a split that holds two windows, the frames at which an input window may start."""
        spans = (range(span.start, span.stop - 2 * self.model.window + 1, every) for span in store.split(split))
        return [span for span in spans if span]

    def samples(self, store: Store) -> int:
        self.grid(store)
        if not (count := sum(map(len, self.starts(store, self.training_split(), self.data.start_every)))):
            raise InputError(
                f"{store.path} has too few frames: no training run holds two windows of {self.model.window}"
            )
        return count
