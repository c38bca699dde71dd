"""A finished store, opened for reading."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from datastore.common.atomic_io import locked, read_json, value_digest, write_json
from datastore.common.errors import InputError
from datastore.format import splits, statistics
from datastore.format.shards import ShardedArray

FORMAT_VERSION = 1
#: Holds a conversion's plan and receipts until the store is finished.
WORK = ".work"
LOCK = ".lock"


class Store:
    """Fields of (frame, channel, *space) in physical units, with what is known about them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not (self.path / "zarr.json").is_file():
            if (self.path / WORK).exists():
                raise InputError(f"{path} is unfinished. Run the command that was writing it again to complete it.")
            problem = "is not a store" if self.path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Make one with `eddyline data convert` or `eddyline data simulate`.")
        self._group = read_json(self.path / "zarr.json")
        self.attrs: dict[str, Any] = self._group.get("attributes", {})
        version = self.attrs.get("eddyline_format")
        if version is None:
            raise InputError(f"{path} is a Zarr store, but Eddyline did not write it.")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has store format {version}, which needs a newer Eddyline.")
        listed = self._group["consolidated_metadata"]["metadata"]
        self.arrays = {name: ShardedArray.from_metadata(self.path / name, listed[name]) for name in listed}
        self.fields = self.arrays["fields"]
        self.shape = self.fields.shape
        self.space = self.shape[2:]
        self.kind: str = self.attrs["kind"]
        self.channels: list[str] = self.attrs["channels"]
        self.roles: list[str] = self.attrs["roles"]
        self.spacing: list[float] = self.attrs["spacing"]
        self.periodic: list[bool] = self.attrs["periodic"]
        self.dt: float | None = self.attrs["dt"]

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, start: int = 0, stop: int | None = None, region: Sequence[slice] = ()) -> np.ndarray:
        """Frames start..stop, optionally cut to one slice per space axis. Every chunk's checksum is verified."""
        return self.fields.read(start, len(self) if stop is None else stop, region)

    def per_frame(self, name: str) -> np.ndarray | None:
        """The array `time`, `trajectory`, `label`, `frame_mean` or `frame_variance`, if the store has it."""
        return self.arrays[name].read(0, len(self)) if name in self.arrays else None

    @cached_property
    def trajectories(self) -> list[range]:
        """The frames of each trajectory. A store of independent items counts as one."""
        return [range(*entry["frames"]) for entry in self.attrs["trajectories"]] or [range(len(self))]

    def split(self, name: str) -> list[range]:
        """A split's frames, as runs that each lie within one trajectory. `all` is every frame."""
        if name == "all":
            return self.trajectories
        if name not in self.attrs["splits"]:
            raise InputError(f"{self.path} has no split {name!r}; it has {', '.join(self.attrs['splits'])} and all.")
        return [range(*span) for span in self.attrs["splits"][name]]

    def windows(self, split: str, length: int, stride: int = 1) -> np.ndarray:
        """The first frames of all runs of `length` consecutive frames in a split."""
        return splits.starts(self.split(split), length, stride)

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Per-channel mean and standard deviation of the training split. A zero deviation counts as 1."""
        found = self.attrs["statistics"]
        if found is None:
            raise InputError(f"{self.path} has no training frames. Set some with `eddyline data split`.")
        mean, std = np.array(found["mean"], np.float32), np.array(found["std"], np.float32)
        return mean, np.where(std > 0, std, np.float32(1))

    def identity(self) -> dict[str, Any]:
        """What a run depends on. It is the same for a copy of the store in another place."""
        described = {key: self.attrs[key] for key in ("channels", "spacing", "periodic", "dt")}
        digests = {"content": self.attrs["content"], "splits": value_digest(self.attrs["splits"])}
        return {"shape": list(self.shape), **described, **digests}

    def set_splits(self, new: splits.Splits, origin: str) -> None:
        """Replaces the splits and the training statistics. No field is read or written."""
        moments = [self.arrays[name].read(0, len(self)) for name in ("frame_mean", "frame_variance")]
        with locked(self.path / LOCK, f"{self.path} is being written"):
            self.attrs |= split_attributes(new, origin, *moments)
            write_json(self.path / "zarr.json", self._group)


def split_attributes(new: splits.Splits, origin: str, mean: np.ndarray, variance: np.ndarray) -> dict[str, Any]:
    train = splits.starts(new.get("train", []), 1)
    return {
        "splits": {name: [[span.start, span.stop] for span in spans if span] for name, spans in new.items()},
        "split_origin": origin,
        "statistics": statistics.merge(mean[train], variance[train]) if len(train) else None,
    }
