"""What every reader and simulation hands to the writer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from datastore.format.splits import Splits

Kind = Literal["cubes", "runs", "snapshots", "images", "points"]
Region = tuple[slice, ...]


@dataclass
class Layout:
    """Everything about a source but its values. Per-axis lists follow the store's order, (z, y, x) or (y, x)."""

    format: str
    kind: Kind
    frames: int
    channels: list[str]
    space: tuple[int, ...]
    dtype: str = "float32"
    #: None where the source does not say.
    spacing: list[float] | None = None
    #: After how many points each axis repeats; None where it does not.
    periods: list[int | None] | None = None
    #: Store axis i is axis transposition[i] of the source's arrays.
    transposition: list[int] | None = None
    time: np.ndarray | None = None
    dt: float | None = None
    label: np.ndarray | None = None
    classes: list[str] | None = None
    #: Each has "frames": [start, stop] and any parameters. If there are none, gaps in `time` separate them.
    trajectories: list[dict[str, Any]] = field(default_factory=list)
    #: The source's own splits, if it has any.
    splits: Splits | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    #: What was measured, assumed or left out; printed, and kept in the store.
    notes: list[str] = field(default_factory=list)

    def roles(self) -> list[str]:
        named = {"u": "vector", "v": "vector", "w": "vector"} if self.kind in ("cubes", "runs") else {}
        named |= {"tangent": "tangent"} if self.kind == "snapshots" else {}
        return [named.get(channel, "scalar") for channel in self.channels]


class Source(ABC):
    """Frames that can be read in any order. It is pickled to MPI ranks, so it holds no open file."""

    layout: Layout
    #: True if frames must be read in order, by one thread.
    sequential = False

    @abstractmethod
    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        """Fills `out`, (frames, channels, *region), with the values of ascending `frames`."""

    def where(self, frame: int, channel: int) -> str:
        """The place of a value in the user's files, for messages."""
        return f"frame {frame}, channel {self.layout.channels[channel]}"

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:  # noqa: B027
        """Raises InputError if any of these is already known to be missing or malformed."""


class ArraySource(Source):
    """Frames that are already in memory, as (frame, channel, *space)."""

    def __init__(self, layout: Layout, values: np.ndarray) -> None:
        self.layout, self.values = layout, values

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        out[...] = self.values[frames][:, channels][(slice(None), slice(None), *region)]
