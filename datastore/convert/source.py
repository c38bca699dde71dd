"""What every reader and simulation hands to the writer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datastore.format.metadata import Axis, Channel, Kind, Trajectory, axis_names, channel_by_name
from datastore.format.shards import crop
from datastore.format.splits import Splits
from datastore.format.store import Store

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
    #: None where the source does not say. On a stretched axis it is the mean.
    spacing: list[float] | None = None
    #: After how many points each axis repeats; None where it does not.
    periods: list[int | None] | None = None
    #: Store axis i is axis transposition[i] of the source's arrays.
    transposition: list[int] | None = None
    time: np.ndarray | None = None
    dt: float | None = None
    label: np.ndarray | None = None
    classes: list[str] | None = None
    #: If there are none, gaps in `time` separate them.
    trajectories: list[Trajectory] = field(default_factory=list)
    #: The source's own splits, if it has any.
    splits: Splits | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    #: What was measured, assumed or left out; printed, and kept in the store.
    notes: list[str] = field(default_factory=list)
    #: The role, group, axis and unit of channels, by name. Any other is described by `channel_by_name`.
    described: dict[str, Channel] = field(default_factory=dict)
    #: The fields that `Source.read_constants` gives.
    constants: list[Channel] = field(default_factory=list)
    #: The positions of each axis's points; None where the source does not say.
    coordinates: list[np.ndarray | None] | None = None
    #: Whether each axis has a solid wall before its first point, and after its last.
    walls: list[tuple[bool, bool]] | None = None
    length_unit: str | None = None
    time_unit: str | None = None
    #: Whether NaN marks a missing value. Otherwise it is an error, as infinity always is.
    masked: bool = False

    @classmethod
    def like(cls, store: Store, format: str, frames: int, region: Region = ()) -> "Layout":
        """For new frames with a store's channels, on its grid or the part of it in `region`.

        Times, trajectories, labels and constants are left for the caller to give.
        """
        meta = store.meta
        cuts = [slice(None)] * (len(meta.axes) - len(region)) + list(region)
        spans = [range(axis.size)[cut] for axis, cut in zip(meta.axes, cuts, strict=True)]
        layout = cls(format, meta.kind, frames, list(store.channels), tuple(map(len, spans)), store.fields.dtype.name)
        layout.described = {channel.name: channel for channel in meta.channels}
        layout.spacing, layout.periods, layout.coordinates, layout.walls = [], [], [], []
        for axis, span in zip(meta.axes, spans, strict=True):
            layout.spacing.append(axis.spacing * span.step)
            layout.periods.append(len(span) if axis.periodic and len(span) * span.step == axis.size else None)
            layout.coordinates.append(axis.points[span] if axis.coordinates or span.start else None)
            layout.walls.append((axis.walls[0] and 0 in span, axis.walls[1] and axis.size - 1 in span))
            layout.length_unit = axis.unit
        layout.transposition, layout.masked = meta.transposition, meta.masked
        layout.dt, layout.time_unit = meta.dt, meta.time_unit
        return layout

    def describe_channels(self) -> list[Channel]:
        """Each of `channels`, with its role, group, axis and unit."""
        return [self.described.get(name) or channel_by_name(name, self.kind) for name in self.channels]

    def axes(self) -> list[Axis]:
        """The grid, as a store records it."""
        axes = []
        for index, (name, size) in enumerate(zip(axis_names(len(self.space)), self.space, strict=True)):
            points = self.coordinates[index] if self.coordinates else None
            if points is not None and len(points) != size:
                raise ValueError(f"{name} has {size} points but {len(points)} coordinates")
            axis = Axis(
                name=name,
                size=size,
                spacing=self.spacing[index] if self.spacing else 1.0,
                periodic=self.periods[index] is not None if self.periods else False,
                walls=self.walls[index] if self.walls else (False, False),
                coordinates=None if points is None else tuple(np.asarray(points, np.float64).tolist()),
                unit=self.length_unit,
            )
            axes.append(axis)
        return axes


class Source(ABC):
    """Frames that can be read in any order. It is pickled to MPI ranks, so it holds no open file."""

    layout: Layout
    #: True if frames must be read in order, by one thread.
    sequential = False

    @abstractmethod
    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        """Fills `out`, (frames, channels, *region), with the values of ascending `frames`."""

    def read_constants(self, trajectory: int, region: Region, out: np.ndarray) -> None:
        """Fills `out`, (constants, *region), with one trajectory's `layout.constants`."""
        raise NotImplementedError(f"{type(self).__name__} has no constant fields")

    def where(self, frame: int, channel: int) -> str:
        """The place of a value in the user's files, for messages."""
        return f"frame {frame}, channel {self.layout.channels[channel]}"

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:  # noqa: B027
        """Raises InputError if any of these is already known to be missing or malformed."""


class ArraySource(Source):
    """Frames in memory, as (frame, channel, *space), and any constant fields, as (trajectory, constant, *space)."""

    def __init__(self, layout: Layout, values: np.ndarray, constants: np.ndarray | None = None) -> None:
        self.layout, self.values, self.constants = layout, values, constants

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        consecutive = frames[-1] - frames[0] + 1 == len(frames)
        rows = slice(frames[0], frames[-1] + 1) if consecutive else frames
        for index, channel in enumerate(channels):
            out[:, index] = crop(self.values[:, channel], region)[rows]

    def read_constants(self, trajectory: int, region: Region, out: np.ndarray) -> None:
        assert self.constants is not None
        out[...] = crop(self.constants[trajectory], region)
