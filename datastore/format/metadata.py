"""What a store says about itself: its channels, axes, trajectories, splits and origin."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from datastore.common.atomic_io import value_digest

FORMAT_VERSION = 2

#: `cubes` and `runs` are time series of 3D and of 2D fields. The rest are independent items.
Kind = Literal["cubes", "runs", "snapshots", "images", "points"]
#: `axial` is a component of an axial vector, such as vorticity or a magnetic field: a reflection flips it where it
#: leaves a `vector` component alone. `tangent` is the rate of change of a snapshot.
Role = Literal["scalar", "vector", "axial", "tensor", "tangent"]
Parameter = bool | int | float | str | None

_AXES_OF_ROLE = {"scalar": 0, "tangent": 0, "vector": 1, "axial": 1, "tensor": 2}
#: Points may lie this share of a step from an even grid and still count as even; text files round them.
_EVEN_WITHIN = 0.01


class Record(BaseModel):
    """The base of the models here: fixed once made, and strict about its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Channel(Record):
    """One component of a field, such as `Channel(name="u", role="vector", group="velocity", axis="x", unit="m/s")`."""

    name: str
    role: Role = "scalar"
    #: The vector or tensor that this is a component of.
    group: str | None = None
    #: "x", "y" or "z" for a vector's component, and two letters for a tensor's. Vorticity in 2D is axial, along "z".
    axis: str = ""
    unit: str | None = None

    @model_validator(mode="after")
    def _check_axis(self) -> "Channel":
        if len(self.axis) != _AXES_OF_ROLE[self.role] or not set(self.axis) <= set("xyz"):
            raise ValueError(f"a {self.role} channel names {_AXES_OF_ROLE[self.role]} of x, y and z, not {self.axis!r}")
        return self


def channel_by_name(name: str, kind: Kind) -> Channel:
    """A channel that nothing describes but its name: in a time series, u, v and w are the velocity along x, y and z."""
    if kind in ("cubes", "runs") and name in ("u", "v", "w"):
        return Channel(name=name, role="vector", group="velocity", axis="xyz"["uvw".index(name)])
    return Channel(name=name, role="tangent" if kind == "snapshots" and name == "tangent" else "scalar")


def axis_names(dims: int) -> str:
    """The space axes in a store's order: "zyx", "yx", or none."""
    return "zyx"[3 - dims :]


class Axis(Record):
    """One space axis of the grid."""

    name: str
    size: int
    #: The distance between neighbours, always positive. On a stretched axis it is their mean.
    spacing: float
    periodic: bool = False
    #: Whether a solid wall bounds the axis before its first point, and after its last.
    walls: tuple[bool, bool] = (False, False)
    #: Each point's position, where the source gives it. Positions may be uneven, and may fall.
    coordinates: tuple[float, ...] | None = None
    unit: str | None = None

    @property
    def points(self) -> np.ndarray:
        """Each point's position as float64 (size,). Where the source gives none, they rise evenly from 0."""
        return self.spacing * np.arange(self.size) if self.coordinates is None else np.array(self.coordinates)

    @property
    def stretched(self) -> bool:
        """Whether the points are unevenly spaced, by more than the rounding of a text file or of float32."""
        points = self.points
        rounding = _EVEN_WITHIN * self.spacing + np.finfo(np.float32).eps * np.abs(points).max()
        return bool(np.abs(points - np.linspace(points[0], points[-1], self.size)).max() > rounding)


class Trajectory(Record):
    """The frames start..stop of one run, and what sets it apart, such as `{"name": "Re100", "re": 100}`."""

    start: int
    stop: int
    parameters: dict[str, Parameter] = {}

    @field_validator("parameters", mode="before")
    @classmethod
    def _as_json_holds_them(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in parameters.items()}
        return plain | {
            key: str(value) for key, value in plain.items() if isinstance(value, float) and not math.isfinite(value)
        }

    @property
    def frames(self) -> range:
        return range(self.start, self.stop)


class Statistics(Record):
    """Each channel's mean and population standard deviation over the training split, without missing values."""

    mean: list[float]
    std: list[float]


class Provenance(Record):
    """Where a store came from."""

    #: The files' paths, or the name of what computed the frames.
    sources: list[str]
    #: The same for every run of the same command on the same sources.
    fingerprint: str
    #: For computed frames, a digest of what they were computed from.
    upstream: str | None = None
    created: str
    format: str
    #: What conversion measured, assumed or left out.
    notes: list[str]
    #: The release of Eddyline that wrote the store.
    version: str


class StoreMetadata(Record):
    """The attributes of a store's Zarr group."""

    eddyline_format: int = FORMAT_VERSION
    kind: Kind
    channels: list[Channel]
    #: Fields that do not change within a trajectory.
    constants: list[Channel] = []
    #: In the store's order, (z, y, x) or (y, x).
    axes: list[Axis]
    #: Whether any value is missing. Missing values are NaN.
    masked: bool = False
    #: Store axis i is axis transposition[i] of the source's arrays.
    transposition: list[int] | None = None
    dt: float | None = None
    time_unit: str | None = None
    #: Empty for independent items.
    trajectories: list[Trajectory] = []
    #: The names of the labels 0, 1, ...
    classes: list[str] | None = None
    #: What holds for the whole store, such as a simulation's settings.
    parameters: dict[str, Any] = {}
    #: Each split's [start, stop) spans.
    splits: dict[str, list[tuple[int, int]]]
    split_origin: str
    #: None if there are no training frames.
    statistics: Statistics | None
    #: A digest of every frame's values, in order. Version 1 has none.
    values_digest: str | None = None
    #: A digest of the constant fields, if there are any.
    constants_digest: str | None = None
    #: Only in version 1: the digest of the frames' moments by which its runs know it.
    content: str | None = None
    #: The XXH3 digest of each shard's file, by array.
    manifest: dict[str, list[str]]
    provenance: Provenance

    def groups(self, role: Role = "vector") -> dict[str, dict[str, int]]:
        """The channel numbers of each group with this role, by axis: `{"velocity": {"x": 0, "y": 1}}`."""
        return grouped(self.channels, role)


def grouped(channels: Sequence[Channel], role: Role) -> dict[str, dict[str, int]]:
    """{group: {axis: position in `channels`}} of those with `role`. A channel without a group is its own."""
    groups: dict[str, dict[str, int]] = {}
    for index, channel in enumerate(channels):
        if channel.role == role:
            groups.setdefault(channel.group or channel.name, {})[channel.axis] = index
    return groups


class StoreIdentity(Record):
    """What a run or a result depends on. It is the same for a copy elsewhere, however that is sharded or compressed."""

    shape: list[int]
    channels: list[str]
    spacing: list[float]
    periodic: list[bool]
    dt: float | None
    #: A digest of every frame's values, in order.
    values: str
    #: A digest of the rest that a model may use: roles, coordinates, walls, constants, trajectories, times and labels.
    description: str
    #: A digest of the splits.
    splits: str

    def digest(self) -> str:
        """All of it in 16 hexadecimal digits, as a key for caches."""
        return value_digest(self.model_dump())
