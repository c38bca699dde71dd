"""Version 1 of the format: its attributes as today's metadata, and the digest by which its runs know a store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from crc32c import crc32c

from datastore.common.atomic_io import value_digest
from datastore.format.digests import array_digest
from datastore.format.metadata import Axis, StoreMetadata, Trajectory, axis_names, channel_by_name

_CHUNK_BYTES, _SHARD_BYTES = 64 << 10, 128 << 20


def migrate(attributes: dict[str, Any], space: Sequence[int]) -> StoreMetadata:
    """The metadata of a version 1 store on the grid `space`. Nothing on disk changes."""
    kept = {key: value for key, value in attributes.items() if key not in ("roles", "spacing", "periodic")}
    per_axis = zip(axis_names(len(space)), space, attributes["spacing"], attributes["periodic"], strict=True)
    axes = [Axis(name=name, size=size, spacing=spacing, periodic=wraps) for name, size, spacing, wraps in per_axis]
    channels = [channel_by_name(name, attributes["kind"]) for name in attributes["channels"]]
    trajectories = []
    for entry in attributes["trajectories"]:
        parameters = {key: value for key, value in entry.items() if key != "frames"}
        trajectories.append(Trajectory(start=entry["frames"][0], stop=entry["frames"][1], parameters=parameters))
    return StoreMetadata.model_validate(kept | {"axes": axes, "channels": channels, "trajectories": trajectories})


def content(
    moments: np.ndarray, transposition: list[int] | None, label: np.ndarray | None, trajectory: np.ndarray | None
) -> str:
    """What version 1 called `content`, from the (2, frame, channel) means and variances and the per-frame arrays."""
    rounded = array_digest(moments.astype("<f4"))
    return value_digest([rounded, transposition, _shard_digests(label), _shard_digests(trajectory)])


def _shard_digests(values: np.ndarray | None) -> list[str] | None:
    """The digests of the files in which version 1 kept a per-frame array, which were part of `content`."""
    if values is None:
        return None
    chunk = min(len(values), _CHUNK_BYTES // values.itemsize)
    chunks = np.pad(values, (0, -len(values) % chunk)).reshape(-1, chunk)
    per_shard, record = min(len(chunks), _SHARD_BYTES // chunks[0].nbytes), chunks[0].nbytes + 4
    digests = []
    for start in range(0, len(chunks), per_shard):
        stored = chunks[start : start + per_shard]
        index = np.full((per_shard, 2), 2**64 - 1, "<u8")
        index[: len(stored)] = [(number * record, record) for number in range(len(stored))]
        parts = (part.tobytes() for part in (*stored, index))
        digests.append(xxhash.xxh3_64_hexdigest(b"".join(p + crc32c(p).to_bytes(4, "little") for p in parts)))
    return digests
