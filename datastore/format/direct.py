"""The fast path for reading an uncompressed shard of Zarr's `sharding_indexed` codec.

Each chunk goes from the page cache to its place in the caller's buffer while it is still in the processor's cache,
and its crc32c is checked on the way.
"""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from crc32c import crc32c

#: (a, b), to turn x into (x - a)·b.
Affine = tuple[np.ndarray, np.ndarray]
#: Along one axis, for one cell of a grid: its share of the cell's number, the part of it used, and where that goes.
Piece = tuple[int, slice, slice]

_CHECKSUM_BYTES = 4
#: The index's entry for a chunk of nothing but the fill value.
_ABSENT = 2**64 - 1


def pieces(spans: Sequence[range], cell: Sequence[int], grid: Sequence[int]) -> list[list[Piece]]:
    """For each axis, the pieces into which a `grid` of cells of shape `cell` cuts that axis's span."""
    result = []
    for axis, (span, side) in enumerate(zip(spans, cell, strict=True)):
        stride, along = math.prod(grid[axis + 1 :]), []
        for index in range(span.start // side, -(-span.stop // side)) if span else ():
            low, high = max(span.start, index * side), min(span.stop, (index + 1) * side)
            inside = slice(low - index * side, high - index * side)
            along.append((index * stride, inside, slice(low - span.start, high - span.start)))
        result.append(along)
    return result


def deliver(values: np.ndarray, out: np.ndarray, affine: Affine | None) -> None:
    """Copies `values` into `out`, through `affine` if there is one."""
    if affine is None:
        out[...] = values
    else:
        np.multiply(values - affine[0], affine[1], out=out)


def read_shard(
    file: Path,
    shard_shape: Sequence[int],
    chunk: Sequence[int],
    fill: np.ndarray,
    box: Sequence[slice],
    out: np.ndarray,
    affine: Affine | None,
) -> None:
    """Reads the `box` of a shard into `out`. `fill` is the array's fill value, in its dtype. Damage is a ValueError."""
    grid = [size // side for size, side in zip(shard_shape, chunk, strict=True)]
    record = np.empty(math.prod(chunk) * fill.itemsize + _CHECKSUM_BYTES, np.uint8)
    payload = record[:-_CHECKSUM_BYTES].view(fill.dtype.newbyteorder("<")).reshape(chunk)
    index = np.empty(math.prod(grid) * 16 + _CHECKSUM_BYTES, np.uint8)  # each chunk's offset and length, as uint64
    with file.open("rb", buffering=0) as opened:
        descriptor = opened.fileno()
        _read_checked(descriptor, index.data, max(0, os.fstat(descriptor).st_size - len(index)))
        offsets = index[:-_CHECKSUM_BYTES].view("<u8")[::2]
        for piece in itertools.product(*pieces([range(cut.start, cut.stop) for cut in box], chunk, grid)):
            numbers, inside, place = zip(*piece, strict=True)
            offset = offsets.item(sum(numbers))
            if offset == _ABSENT:
                deliver(fill, out[place], affine)
            else:
                _read_checked(descriptor, record.data, offset)
                deliver(payload[inside], out[place], affine)


def _read_checked(descriptor: int, buffer: memoryview, offset: int) -> None:
    whole = os.preadv(descriptor, [buffer], offset) == len(buffer)
    if not whole or crc32c(buffer[:-_CHECKSUM_BYTES]) != int.from_bytes(buffer[-_CHECKSUM_BYTES:], "little"):
        raise ValueError("a checksum does not match")
