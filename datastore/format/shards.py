"""One sharded Zarr v3 array. A shard is one file: a run of whole frames, or a slab of one large frame.

zarr makes the metadata, writes every shard and reads compressed ones, through its zarrs pipeline. It is imported when
first needed. Uncompressed shards are read by `direct`, which is faster and also checks the checksums of a partial read.
"""

import itertools
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from datastore.common import atomic_io
from datastore.common.errors import InputError
from datastore.format import direct
from datastore.format.digests import WHOLE_FRAME_BYTES, slab_axis

#: The default size of a shard. zarrs makes two copies of one as it writes it. From 32 MiB, glibc takes the memory for
#: each afresh from the kernel, and the page faults nearly double the cost of a conversion.
SHARD_BYTES = 16 << 20
#: The digest of a shard that holds nothing but the fill value. Zarr keeps no file for it.
EMPTY = ""

_SMALL_CHUNK_BYTES = 64 << 10
# Whole rows keep full reads fast; thin bundles of them keep crops cheap.
_CHUNK_SIDES = {0: (), 2: (128, 128), 3: (8, 16, 128)}
_CHECKED = [{"name": "crc32c"}]
# Blosc's shuffle is what makes floats compress. zarrs skips crc32c when it reads part of a shard, but never zstd's own
# checksum, so zstd at its fastest follows as the checksum.
_COMPRESSED = [
    {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 0}},
    {"name": "zstd", "configuration": {"level": -100, "checksum": True}},
]
_IMPORTED_BY = os.getpid()
_zarr_settings = threading.Lock()

Box = tuple[slice, ...]


def crop(values: np.ndarray, region: Sequence[slice]) -> np.ndarray:
    """A view of `values`, cut to `region` on its last axes."""
    index: Any = (..., *region)
    return values[index]


def _count(size: int, piece: int) -> int:
    return -(-size // piece)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces, of at most `most`, that cover `size`."""
    return _count(size, _count(size, most))


def _shapes(shape: Sequence[int], itemsize: int, shard_bytes: int) -> tuple[list[int], list[int]]:
    """The shapes of a chunk and of a shard, for an array of (frame, channel, *space) or of fewer axes."""
    space, frame_bytes = shape[2:], math.prod(shape[1:]) * itemsize
    frames = min(shape[0], max(1, min(_SMALL_CHUNK_BYTES, shard_bytes) // frame_bytes))
    chunk = [frames, *shape[1:2], *map(_even, space, _CHUNK_SIDES[len(space)])]
    shard = [_count(size, side) * side for size, side in zip(shape, chunk, strict=True)]
    shard[0] = min(shard[0], frames * max(1, shard_bytes // (frames * frame_bytes)))
    if space and frame_bytes > max(shard_bytes, WHOLE_FRAME_BYTES):
        axis = 2 + slab_axis(space)
        layers = max(1, shard_bytes // (frame_bytes // shape[axis]))
        chunk[axis] = min(chunk[axis], layers)
        shard[axis] = chunk[axis] * _even(_count(shape[axis], chunk[axis]), layers // chunk[axis])
    return chunk, shard


class ShardedArray:
    """The array with this Zarr `metadata` in the folder `path`. Shards are numbered in C order.

    `digests` are those of its shards' files. Without them, every shard must have a file. `after_read` may
    raise an error of its own, if what was read cannot be trusted.
    """

    def __init__(
        self,
        path: Path,
        metadata: dict[str, Any],
        digests: Sequence[str] = (),
        after_read: Callable[[], None] | None = None,
    ) -> None:
        self._after_read = after_read
        self.path, self.metadata, self.digests = path, metadata, digests
        sharding = metadata["codecs"][0]["configuration"]
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.chunk: tuple[int, ...] = tuple(sharding["chunk_shape"])
        self.shard_shape: tuple[int, ...] = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        self.dtype = np.dtype("T" if metadata["data_type"] == "string" else metadata["data_type"])
        self.compressed = [codec["name"] for codec in sharding["codecs"]] != ["bytes", "crc32c"]
        self.frame_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._grid = tuple(map(_count, self.shape, self.shard_shape))
        self.shards = math.prod(self._grid)
        #: The number of shards into which each frame is cut.
        self.slabs = math.prod(self._grid[1:])
        self._opened: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    @classmethod
    def plan(
        cls,
        path: Path,
        shape: Sequence[int],
        dtype: Any,
        dimensions: Sequence[str],
        *,
        shard_bytes: int | None = None,
        compress: bool = False,
        attributes: dict[str, Any] | None = None,
    ) -> Self:
        """A new array, of which nothing is on disk yet."""
        import zarr

        dtype = np.dtype(dtype)
        chunk, shard = _shapes(shape, dtype.itemsize, shard_bytes or SHARD_BYTES)
        files: dict[str, Any] = {}
        zarr.create_array(
            files,
            shape=tuple(shape),
            dtype=dtype,
            chunks=tuple(chunk),
            shards=tuple(shard),
            compressors=_COMPRESSED if compress else _CHECKED,  # type: ignore[arg-type]
            fill_value=np.nan if dtype.kind == "f" else None,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=dimensions,
            attributes=attributes,
        )
        return cls(path, json.loads(files["zarr.json"].to_bytes()))

    def write_metadata(self) -> None:
        """Writes the array's own zarr.json, by which other tools open it."""
        atomic_io.write_json(self.path / "zarr.json", self.metadata)

    def file(self, shard: int) -> Path:
        """A shard's file, such as `c.3.0.0.0.0`."""
        return self.path / ".".join(["c", *map(str, self._position(shard))])

    def box(self, shard: int) -> Box:
        """The part of the array that a shard holds, as one slice per axis."""
        axes = zip(self._position(shard), self.shard_shape, self.shape, strict=True)
        return tuple(slice(index * side, min((index + 1) * side, size)) for index, side, size in axes)

    def frames(self, shard: int) -> range:
        """The frames of which a shard holds the whole or a slab."""
        return range(self.shape[0])[self.box(shard)[0]]

    def write(self, shard: int, values: np.ndarray) -> str:
        """Writes the values of `box(shard)` in place, forces them to disk, and returns the file's digest."""
        file = self.file(shard)
        atomic_io.remove(file)  # zarr would read what a killed writer left, to merge it with a last, short shard
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._zarr()[self.box(shard)] = values
        except RuntimeError as error:  # how zarrs reports a full disk
            raise OSError(f"cannot write {file}: {error}") from error
        if not file.exists():
            return EMPTY
        digest = atomic_io.file_digest(file)
        atomic_io.sync(file)
        return digest

    def read(
        self,
        start: int,
        stop: int,
        region: Sequence[slice] = (),
        out: np.ndarray | None = None,
        affine: direct.Affine | None = None,
    ) -> np.ndarray:
        """Frames start..stop, cut to `region` on the last axes. With `affine` = (a, b), gives (x - a)·b."""
        if not 0 <= start <= stop <= self.shape[0]:
            raise InputError(f"{self.path} has frames 0:{self.shape[0]}, not {start}:{stop}")
        cuts = [slice(start, stop)] + [slice(None)] * (len(self.shape) - 1 - len(region)) + list(region)
        spans = [range(size)[cut] for size, cut in zip(self.shape, cuts, strict=True)]
        if any(span.step != 1 for span in spans):
            raise InputError("a region cannot have a step; read the block and slice the result")
        if out is None:
            out = np.empty(tuple(map(len, spans)), self.dtype if affine is None else np.float32)
        try:
            for pieces in itertools.product(*direct.pieces(spans, self.shard_shape, self._grid)):
                numbers, inside, place = zip(*pieces, strict=True)
                self._read_shard(sum(numbers), inside, out[place], affine)
        finally:
            if self._after_read:
                self._after_read()
        return out

    def _read_shard(self, shard: int, inside: Box, out: np.ndarray, affine: direct.Affine | None) -> None:
        file, fill = self.file(shard), np.array(self.metadata["fill_value"], self.dtype)
        try:
            if self.digests and self.digests[shard] == EMPTY:
                direct.deliver(fill, out, affine)
            elif self.compressed:
                file.stat()  # zarr would give fill values for a missing file
                corner = (cut.start for cut in self.box(shard))
                box = tuple(slice(low + cut.start, low + cut.stop) for low, cut in zip(corner, inside, strict=True))
                direct.deliver(self._zarr()[box], out, affine)
            else:
                direct.read_shard(file, self.shard_shape, self.chunk, fill, inside, out, affine)
        except FileNotFoundError:
            raise _bad_shard(file, "is missing") from None
        except (RuntimeError, ValueError, OSError) as error:
            if getattr(error, "errno", None):  # the file system's complaint, not a codec's
                raise
            raise _bad_shard(file, f"is damaged: {error}") from error

    def _position(self, shard: int) -> list[int]:
        return [shard // math.prod(self._grid[axis + 1 :]) % count for axis, count in enumerate(self._grid)]

    def _zarr(self) -> Any:
        """zarr's view of the array. zarrs's threads do not survive a fork, so a forked worker does without zarrs."""
        if self._opened is None or self._opened[0] != os.getpid():
            import zarr
            from zarr.storage import LocalStore, StorePath

            settings = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"} if os.getpid() == _IMPORTED_BY else {}
            with _zarr_settings, zarr.config.set(settings):
                self._opened = (os.getpid(), zarr.Array.from_dict(StorePath(LocalStore(self.path)), self.metadata))
        return self._opened[1]


def _bad_shard(file: Path, problem: str) -> InputError:
    return InputError(f"shard {file} {problem}. Run the command that made the store again to repair it.")
