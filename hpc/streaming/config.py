"""The streaming recipe. docs/streaming.md describes each field."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine.config import Recipe
from hpc.streaming.data import velocity_channels, velocity_statistics

#: The FNO's `PADDING`, repeated so that a recipe loads without torch.
_PADDING = 6
#: The official probes of `mvpe`, and the grid that they lie on.
_PROBE_ROWS, _PROBE_COLUMNS, _OFFICIAL_GRID = range(8, 25, 2), (13, 21, 29, 37), (32, 64)
#: Sizes far beyond any in use, so that a slip of the keyboard is refused before it fills the memory.
_MOST_CHANNELS, _MOST_SPECTRAL_WEIGHTS = 4096, 4 * 10**9


class Network(Settings):
    """The `model` section."""

    kind: Literal["fno", "compact"] = "compact"
    window: int = Field(20, ge=2, le=1000)
    width: int = Field(64, ge=2, le=_MOST_CHANNELS, multiple_of=2)
    #: For the FNO.
    modes: list[PositiveInt] = Field(default=[4, 12, 16], min_length=3, max_length=3)
    layers: int = Field(4, ge=1, le=64)
    hidden: int = Field(128, ge=1, le=_MOST_CHANNELS)
    heads: Literal[1, 2] = 1
    #: For the compact network.
    multipliers: list[PositiveInt] = Field(default=[1, 1, 2], min_length=1, max_length=8)
    memory: int = Field(12, ge=1, le=1000)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.kind == "compact" and self.width * max(self.multipliers) > _MOST_CHANNELS:
            raise ValueError(f"width × multipliers may be at most {_MOST_CHANNELS} channels")
        # Each mode has four signs of its time and row frequencies, and a complex matrix for each.
        if self.kind == "fno" and 8 * math.prod(self.modes) * self.width**2 * self.layers > _MOST_SPECTRAL_WEIGHTS:
            raise ValueError(f"this width, modes and layers make more than {_MOST_SPECTRAL_WEIGHTS:,} weights")
        return self


class Data(Settings):
    """The `data` section."""

    stride: PositiveInt = 2
    grid: list[PositiveInt] | None = Field(None, min_length=2, max_length=2)
    start_every: PositiveInt = 1
    all_runs: bool = False
    augment: bool = False


class Scoring(Settings):
    """What the official scores depend on."""

    #: The width constant of intervals and of `sps`, in the velocity's units. With None it follows the data.
    sigma: PositiveFloat | None = None
    probe_rows: list[NonNegativeInt] | None = Field(None, min_length=1)
    probe_columns: list[NonNegativeInt] | None = Field(None, min_length=1)

    def probes(self, rows: int, columns: int) -> tuple[list[int], list[int]]:
        """The official probes of the 32×64 grid, moved in proportion on any other."""
        chosen = self.probe_rows or [row * rows // _OFFICIAL_GRID[0] for row in _PROBE_ROWS]
        across = self.probe_columns or [column * columns // _OFFICIAL_GRID[1] for column in _PROBE_COLUMNS]
        if max(chosen) >= rows or max(across) >= columns:
            raise InputError(f"the probes at rows {chosen} and columns {across} leave the {rows}×{columns} grid")
        return chosen, across


class Evaluate(Scoring):
    """The `evaluate` section, which also sets up a live stream."""

    adapter: Literal["none", "e033", "last_layer", "whole_model", "calibrated"] = "calibrated"
    coverage: float | None = Field(None, gt=0, lt=1)
    lr: PositiveFloat = 1e-4
    blend: bool = True
    rescale: NonNegativeFloat = 0.65
    trajectories: list[str] = Field(default=[])


class Config(Recipe):
    """A whole streaming recipe."""

    model: Network = Network()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    def training_split(self) -> str:
        return "all" if self.data.all_runs else "train"

    def grid(self, store: Store) -> list[int]:
        """The rows and columns that the model sees, after checking that the store suits it."""
        velocity_channels(store)
        grid, network = [math.ceil(n / self.data.stride) for n in store.space], self.model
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
        """A store's frames as the model takes them: (time, row, column, u and v), in physical units."""
        thinned = values[:, :, :: self.data.stride, :: self.data.stride]
        return np.stack([thinned[:, channel] for channel in velocity_channels(store)], -1)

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
        velocity_statistics(store)
        return count
