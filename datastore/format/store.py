"""A finished store, opened for reading."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from datastore.common.atomic_io import read_json, value_digest, write_json
from datastore.common.errors import InputError
from datastore.common.locking import locked
from datastore.format import digests, splits, version_1
from datastore.format.metadata import FORMAT_VERSION, Statistics, StoreIdentity, StoreMetadata
from datastore.format.shards import ShardedArray, crop
from datastore.format.statistics import Moments, frame_moments, pooled_moments

#: Holds a conversion's plan and receipts until the store is finished.
WORK = ".work"
LOCK = ".lock"
_BLOCK_BYTES = 8 << 20


class _Witness:
    """Notices that another store has taken the place of the one that was opened, as `--overwrite` may make happen."""

    #: These change when a store is split again, repaired or written again with the same values.
    _FREE = frozenset({"splits", "split_origin", "statistics", "manifest", "provenance"})

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stamp = self._stat()
        self.group = read_json(file)

    def __call__(self) -> None:
        try:
            stamp = self._stat()
            same = stamp == self._stamp or self._essence(read_json(self._file)) == self._essence(self.group)
        except FileNotFoundError:
            same = False
        if not same:
            raise InputError(
                f"{self._file.parent} was replaced or removed after it was opened, so it cannot be read on."
            )
        self._stamp = stamp

    def _stat(self) -> tuple[int, int]:
        status = self._file.stat()
        return status.st_ino, status.st_mtime_ns

    def _essence(self, group: dict[str, Any]) -> dict[str, Any]:
        attributes = {key: value for key, value in group.get("attributes", {}).items() if key not in self._FREE}
        return group | {"attributes": attributes}


class Store:
    """Fields of (frame, channel, *space) in physical units. `meta` holds all that is known about them.

    For example, `datastore.open("flow.zarr").read(0, 10)` gives the first ten frames.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not (self.path / "zarr.json").is_file():
            if (self.path / WORK / "plan.json").exists():
                raise InputError(f"{path} is unfinished. Run the command that was writing it again to complete it.")
            problem = "is not a store" if self.path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Make one with `eddyline data convert` or `eddyline data simulate`.")
        witness = self._witness = _Witness(self.path / "zarr.json")
        group = witness.group
        try:
            attributes = group.get("attributes", {})
            version = attributes.get("eddyline_format")
            if version is None:
                raise InputError(
                    f"{path} is a Zarr store, but Eddyline did not write it. `eddyline data convert` can read it."
                )
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has store format {version}, which needs a newer Eddyline.")
            listed = group["consolidated_metadata"]["metadata"]
            self.arrays = {
                name: ShardedArray(self.path / name, listed[name], files, witness)
                for name, files in attributes["manifest"].items()
            }
            self.fields = self.arrays["fields"]
            #: (frame, channel, *space)
            self.shape = self.fields.shape
            self.space = self.shape[2:]
            migrated = version_1.migrate(attributes, self.space) if version == 1 else attributes
            self.meta = StoreMetadata.model_validate(migrated)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise InputError(
                f"{self.path / 'zarr.json'} is damaged ({cause}). Delete the store and make it again."
            ) from error
        self.kind = self.meta.kind
        self.channels = [channel.name for channel in self.meta.channels]
        self.roles = [channel.role for channel in self.meta.channels]
        self.spacing = [axis.spacing for axis in self.meta.axes]
        self.periodic = [axis.periodic for axis in self.meta.axes]
        self.dt = self.meta.dt

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}: {len(self)} frames of {', '.join(self.channels)} on {self.space})"

    def read(self, start: int = 0, stop: int | None = None, region: Sequence[slice] = ()) -> np.ndarray:
        """Frames start..stop as (frame, channel, *space), optionally cut to one slice per space axis.

        Missing values are NaN. Every chunk's checksum is verified.
        """
        return self.fields.read(start, len(self) if stop is None else stop, region)

    def constants(self, trajectory: int = 0, region: Sequence[slice] = ()) -> np.ndarray:
        """One trajectory's `meta.constants` as float32 (constant, *space). Without any, the first axis is empty."""
        if not 0 <= trajectory < len(self.trajectories):
            raise InputError(f"{self.path} has trajectories 0:{len(self.trajectories)}, not {trajectory}")
        if not self.meta.constants:
            return crop(np.empty((0, *self.space), np.float32), region)
        return self.arrays["constants"].read(trajectory, trajectory + 1, region)[0]

    def per_frame(self, name: str) -> np.ndarray | None:
        """The array `time`, `trajectory`, `label`, `frame_mean` or `frame_variance`, if the store has it."""
        return self.arrays[name].read(0, len(self)) if name in self.arrays else None

    @cached_property
    def trajectories(self) -> list[range]:
        """The frames of each trajectory. A store of independent items counts as one."""
        return [trajectory.frames for trajectory in self.meta.trajectories] or [range(len(self))]

    def trajectory_of(self, frame: int) -> int:
        """The number of the trajectory that holds a frame."""
        return int(np.searchsorted(self._trajectory_stops, frame, side="right"))

    @cached_property
    def _trajectory_stops(self) -> np.ndarray:
        return np.array([frames.stop for frames in self.trajectories])

    def split(self, name: str) -> list[range]:
        """A split's frames, as runs that each lie within one trajectory. `all` is every frame."""
        if name == "all":
            return self.trajectories
        if name not in self.meta.splits:
            raise InputError(f"{self.path} has no split {name!r}; it has {', '.join(self.meta.splits)} and all.")
        return [range(*span) for span in self.meta.splits[name]]

    def windows(self, split: str, length: int, stride: int = 1) -> np.ndarray:
        """The first frames of all runs of `length` consecutive frames in a split."""
        return splits.starts(self.split(split), length, stride)

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation over the training split, as float32. A deviation of 0 gives 1."""
        found = self.meta.statistics
        if found is None:
            raise InputError(f"{self.path} has no training frames. Set some with `eddyline data split`.")
        mean, std = np.array(found.mean, np.float32), np.array(found.std, np.float32)
        return mean, np.where(std > 0, std, np.float32(1))

    def frame_digests(self, frames: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """A uint64 digest of the values of each of `frames`, or of all. Equal frames of any two stores share it."""
        return self._digests.copy() if frames is None else self._digests[np.asarray(frames, np.int64)]

    @cached_property
    def _digests(self) -> np.ndarray:
        stored = self.per_frame("frame_digest")
        return np.concatenate(list(map(digests.frame_digests, self._blocks()))) if stored is None else stored

    def identity(self) -> StoreIdentity:
        """What a run or a result depends on. For a version 1 store, the first call reads every frame."""
        meta = self.meta
        described = meta.model_dump(
            mode="json", include={"kind", "channels", "constants", "axes", "transposition", "trajectories", "classes"}
        )
        per_frame = [self.per_frame(name) for name in ("time", "label")]
        beside = [None if values is None else digests.array_digest(values.astype("<f8")) for values in per_frame]
        return StoreIdentity(
            shape=list(self.shape),
            channels=self.channels,
            spacing=self.spacing,
            periodic=self.periodic,
            dt=self.dt,
            values=meta.values_digest or digests.array_digest(self._digests),
            description=value_digest([described, beside, meta.constants_digest]),
            splits=value_digest(meta.splits),
        )

    def version_1_identity(self) -> dict[str, Any]:
        """Equals the `identity` in a version 1 run.json if that run was trained on this data, with these splits."""
        return {
            "shape": list(self.shape),
            "channels": self.channels,
            "spacing": self.spacing,
            "periodic": self.periodic,
            "dt": self.dt,
            "content": self.version_1_content,
            "splits": value_digest(self.meta.splits),
        }

    @cached_property
    def version_1_content(self) -> str:
        """The key under which version 1 weights list the frames of this data that they have `seen`."""
        if self.meta.content is not None:
            return self.meta.content
        if self.space and self.fields.slabs == 1:  # moments merged from slabs are rounded differently
            moments = np.stack([self.arrays[name].read(0, len(self)) for name in ("frame_mean", "frame_variance")])
        else:
            moments = np.concatenate([frame_moments(block)[1:] for block in self._blocks()], axis=1)
        return version_1.content(
            moments, self.meta.transposition, self.per_frame("label"), self.per_frame("trajectory")
        )

    def set_splits(self, new: splits.Splits, origin: str) -> None:
        """Replaces the splits and the training statistics. No shard changes."""
        changed = split_attributes(new, origin, self.arrays)
        with locked(self.path / LOCK, f"{self.path} is being written"):
            self.update_attributes(changed)

    def split_by_fractions(self, fractions: str) -> None:
        """Sets the splits from "train,val,test" shares. Time series are cut by time, and items are stratified.

        Snapshots without labels are cut by time too: neighbours are usually states of one run, and nearly the same.
        """
        shares, labels = splits.parse_fractions(fractions), self.per_frame("label")
        if self.meta.trajectories or (labels is None and self.kind not in ("images", "points")):
            self.set_splits(splits.by_time(self.trajectories, shares), f"by time, {fractions}")
        else:
            self.set_splits(splits.stratified(len(self), labels, shares), f"stratified, {fractions}")

    def update_attributes(self, changed: dict[str, Any]) -> None:
        """Rewrites some attributes on disk, in the store's own version. The caller holds the store's lock."""
        self._witness()
        group = read_json(self.path / "zarr.json")
        group["attributes"] |= changed
        write_json(self.path / "zarr.json", group)
        self.meta = Store(self.path).meta
        for name, files in self.meta.manifest.items():
            self.arrays[name].digests = files

    def _blocks(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_BYTES // self.fields.frame_bytes)
        return (self.read(start, min(start + step, len(self))) for start in range(0, len(self), step))


def split_attributes(new: splits.Splits, origin: str, arrays: Mapping[str, ShardedArray]) -> dict[str, Any]:
    """The attributes `splits`, `split_origin` and `statistics` of the store that has these arrays."""
    statistics = _statistics(splits.covered(new.get("train", []), arrays["fields"].shape[0]), arrays)
    return {
        "splits": {name: [[span.start, span.stop] for span in spans if span] for name, spans in new.items()},
        "split_origin": origin,
        "statistics": None if statistics is None else statistics.model_dump(),
    }


def _statistics(chosen: np.ndarray, arrays: Mapping[str, ShardedArray]) -> Statistics | None:
    """Of the frames where `chosen` is true."""
    if not chosen.any():
        return None

    def read(name: str) -> np.ndarray:
        values = arrays[name].read(0, len(chosen))
        return values if chosen.all() else values.compress(chosen, axis=0)

    if "frame_mean" not in arrays:
        return pooled_moments(read("fields")).statistics()
    mean, cells = read("frame_mean"), math.prod(arrays["fields"].shape[2:])
    known = read("frame_count") if "frame_count" in arrays else np.full(mean.shape, cells)
    return Moments(known, mean, read("frame_variance")).statistics()
