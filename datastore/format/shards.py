"""One Zarr v3 array in the `sharding_indexed` layout: uncompressed chunks, each followed by its crc32c.

A shard is a run of whole frames. Reading and writing the layout directly lets a chunk go from the page cache to its
place in the caller's buffer while it is still in the processor's cache. zarr and tensorstore both take longer over a
window of cubes than loose .npy files do.
"""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from crc32c import crc32c

from datastore.common.atomic_io import replacing, write_json
from datastore.common.errors import InputError

SHARD_BYTES = 128 << 20
_SMALL_CHUNK_BYTES = 64 << 10
# Whole rows keep full reads fast; thin bundles of them keep crops cheap.
_CHUNK_SIDES = {0: (), 2: (128, 128), 3: (8, 16, 128)}
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def _count(size: int, piece: int) -> int:
    return -(-size // piece)


def _checksum(data: Any) -> bytes:
    return crc32c(data).to_bytes(4, "little")


class ShardedArray:
    """An array of (frame, ...) in the folder `path`."""

    def __init__(self, path: Path, shape: Sequence[int], dtype: Any, chunk: Sequence[int], shard_frames: int) -> None:
        self.path, self.shape, self.chunk, self.shard_frames = path, tuple(shape), tuple(chunk), shard_frames
        self.dtype = np.dtype(dtype).newbyteorder("<")
        self.shards = _count(self.shape[0], shard_frames)
        self.frame_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._grid = tuple(_count(n, c) for n, c in zip((shard_frames, *shape[1:]), chunk, strict=True))
        self._padded = tuple(g * c for g, c in zip(self._grid, chunk, strict=True))
        self._record = math.prod(chunk) * self.dtype.itemsize + 4
        self._indexes: dict[int, bytes] = {}

    @classmethod
    def plan(cls, path: Path, shape: Sequence[int], dtype: Any, shard_bytes: int = SHARD_BYTES) -> "ShardedArray":
        """Chooses chunks and shards for a new array."""
        frame_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        frames = min(shape[0], max(1, min(_SMALL_CHUNK_BYTES, shard_bytes) // frame_bytes))
        sides = [_count(n, _count(n, side)) for n, side in zip(shape[2:], _CHUNK_SIDES[len(shape[2:])], strict=True)]
        chunks = min(_count(shape[0], frames), max(1, shard_bytes // (frames * frame_bytes)))
        return cls(path, shape, dtype, (frames, *shape[1:2], *sides), frames * chunks)

    @classmethod
    def from_metadata(cls, path: Path, metadata: dict[str, Any]) -> "ShardedArray":
        chunk = metadata["codecs"][0]["configuration"]["chunk_shape"]
        shard = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        return cls(path, metadata["shape"], metadata["data_type"], chunk, shard[0])

    def write_metadata(self) -> dict[str, Any]:
        space = ("z", "y", "x")[5 - len(self.shape) :] if len(self.shape) > 2 else ()
        sharding = {"chunk_shape": self.chunk, "codecs": _CODECS, "index_codecs": _CODECS, "index_location": "end"}
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._padded}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "NaN" if self.dtype.kind == "f" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": ("frame", "channel", *space)[: len(self.shape)],
            "attributes": {},
        }
        write_json(self.path / "zarr.json", metadata)
        return metadata

    def file(self, shard: int) -> Path:
        return self.path / (f"c.{shard}" + ".0" * (len(self.shape) - 1))

    def frames(self, shard: int) -> range:
        return range(shard * self.shard_frames, min((shard + 1) * self.shard_frames, self.shape[0]))

    def write(self, shard: int, blocks: Iterable[np.ndarray]) -> str:
        """Writes a whole shard from consecutive blocks of frames, and returns the file's digest.

        Every block but the last must hold a multiple of `chunk[0]` frames.
        """
        digest = xxhash.xxh3_64()
        record = np.empty(self._record, np.uint8)
        payload = record[:-4].view(self.dtype).reshape(self.chunk)
        with replacing(self.file(shard)) as scratch, scratch.open("wb") as file:
            for block in blocks:
                for corner in itertools.product(*map(range, [0] * block.ndim, block.shape, self.chunk)):
                    piece = block[tuple(slice(a, a + c) for a, c in zip(corner, self.chunk, strict=True))]
                    if piece.shape != self.chunk:
                        payload[...] = 0
                    payload[tuple(map(slice, piece.shape))] = piece
                    record.data[-4:] = _checksum(record[:-4])
                    digest.update(record.data)
                    file.write(record.data)
            digest.update(self._index(shard))
            file.write(self._index(shard))
        return digest.hexdigest()

    def read(
        self,
        start: int,
        stop: int,
        region: Sequence[slice] = (),
        out: np.ndarray | None = None,
        affine: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Frames start..stop, cut to `region` on the space axes. With `affine` = (a, b), gives (x - a)·b."""
        if not 0 <= start <= stop <= self.shape[0]:
            raise InputError(f"{self.path} has frames 0:{self.shape[0]}, not {start}:{stop}")
        cuts = [slice(None)] * (len(self.shape) - 1 - len(region)) + list(region)
        spans = [range(n)[cut] for n, cut in zip(self.shape[1:], cuts, strict=True)]
        if any(span.step != 1 for span in spans):
            raise InputError("a region cannot have a step; read the block and slice the result")
        if out is None:
            out = np.empty((stop - start, *map(len, spans)), self.dtype if affine is None else np.float32)
        strides = [math.prod(self._grid[axis + 1 :]) for axis in range(len(self.shape))]
        inner = list(map(_pieces, spans, self.chunk[1:], strides[1:]))
        record = np.empty(self._record, np.uint8)
        raw, stored = record[:-4], record.data[-4:]
        payload = raw.view(self.dtype).reshape(self.chunk)
        for shard in range(start // self.shard_frames, _count(stop, self.shard_frames)):
            first = shard * self.shard_frames
            local = range(max(start, first) - first, min(stop - first, self.shard_frames))
            target = out[max(first - start, 0) :]
            descriptor = self._open(shard)
            try:
                for piece in itertools.product(_pieces(local, self.chunk[0], strides[0]), *inner):
                    numbers, inside, place = zip(*piece, strict=True)
                    size = os.preadv(descriptor, [record.data], sum(numbers) * self._record)
                    if size != self._record or _checksum(raw) != stored:
                        raise self._damaged(shard, "is damaged: a checksum does not match")
                    if affine is None:
                        target[place] = payload[inside]
                    else:
                        np.multiply(payload[inside] - affine[0], affine[1], out=target[place])
            finally:
                os.close(descriptor)
        return out

    def _stored_chunks(self, shard: int) -> int:
        return _count(len(self.frames(shard)), self.chunk[0]) * math.prod(self._grid[1:])

    def _index(self, shard: int) -> bytes:
        count = self._stored_chunks(shard)
        if count not in self._indexes:
            index = np.full((math.prod(self._grid), 2), 2**64 - 1, "<u8")
            index[:count, 0], index[:count, 1] = np.arange(count) * self._record, self._record
            self._indexes[count] = index.tobytes() + _checksum(index.tobytes())
        return self._indexes[count]

    def _open(self, shard: int) -> int:
        """Opens a shard whose chunks lie where we put them; another tool's rewrite could order them differently."""
        try:
            descriptor = os.open(self.file(shard), os.O_RDONLY)
        except FileNotFoundError:
            raise self._damaged(shard, "is missing") from None
        index = self._index(shard)
        if os.pread(descriptor, len(index) + 1, self._stored_chunks(shard) * self._record) != index:
            os.close(descriptor)
            raise self._damaged(shard, "is damaged: its size or its index is wrong")
        return descriptor

    def _damaged(self, shard: int, problem: str) -> InputError:
        return InputError(
            f"shard {self.file(shard)} {problem}. Run the command that made the store again to repair it."
        )


def _pieces(span: range, side: int, stride: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along one axis that `span` touches: its offset in chunks, the part used, and where that goes."""
    pieces = []
    for chunk in range(span.start // side, _count(span.stop, side)) if span else ():
        low, high = max(span.start, chunk * side), min(span.stop, (chunk + 1) * side)
        inside = slice(low - chunk * side, high - chunk * side)
        pieces.append((chunk * stride, inside, slice(low - span.start, high - span.start)))
    return pieces
