"""A 64-bit digest of each frame's values, by which a frame is known in any store.

A frame's digest is the sum, modulo 2⁶⁴, of a hash of each of its pieces and that piece's place. A small frame is one
piece. A large one has a piece for each channel and layer, so the digests of its slabs add up to its own.
"""

import math
from collections.abc import Sequence

import numpy as np
import xxhash

#: A frame of at most this size is one piece, and is never cut into slabs.
WHOLE_FRAME_BYTES = 1 << 20
#: Pieces shorter than this are hashed a column at a time, since a call for each would cost more than the hash.
_SHORT_PIECE_BYTES = 128
_ROWS_IN_CACHE = 1 << 14


def slab_axis(space: Sequence[int]) -> int:
    """The space axis along which a large frame is cut: the first that has more than one point."""
    return next((axis for axis, size in enumerate(space) if size > 1), 0)


def frame_digests(block: np.ndarray, space: Sequence[int] | None = None, first_layer: int = 0) -> np.ndarray:
    """The uint64 (frame,) digests of (frame, channel, *space).

    If `block` is a slab of frames on the larger grid `space`, starting at `first_layer`, the result is its share.
    """
    space = block.shape[2:] if space is None else space
    frames, channels = block.shape[:2]
    if not block.size:
        return np.zeros(frames, np.uint64)
    places = np.array([xxhash.xxh3_64_intdigest(str([channels, *map(int, space)]).encode())], np.uint64)
    layered = bool(space) and channels * math.prod(space) * block.itemsize > WHOLE_FRAME_BYTES
    if layered:
        axis = slab_axis(space)
        layers = first_layer + np.arange(block.shape[2 + axis])
        places = _mix(places + (space[axis] * np.arange(channels)[:, None] + layers).ravel().astype(np.uint64))
    pieces = np.ascontiguousarray(block).reshape(frames * len(places), -1).view(np.uint8)
    hashes = _hash_rows(pieces).reshape(frames, len(places))
    hashes ^= places
    return _mix(hashes).sum(1) if layered else hashes[:, 0]


def array_digest(values: np.ndarray) -> str:
    """A digest of an array's bytes, in 16 hexadecimal digits."""
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).data)


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    """A uint64 for each row of uint8 (row, byte)."""
    if rows.shape[1] >= _SHORT_PIECE_BYTES:
        return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
    words = (np.pad(rows, [(0, 0), (0, -rows.shape[1] % 8)]) if rows.shape[1] % 8 else rows).view("<u8")
    hashes = np.full(len(rows), rows.shape[1], np.uint64)
    for start in range(0, len(rows), _ROWS_IN_CACHE):
        part = hashes[start : start + _ROWS_IN_CACHE]
        for column in words[start : start + _ROWS_IN_CACHE].T:
            part ^= column
            _mix(part)
    return hashes


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64, in place: a bijection of uint64 in which each bit of the input affects each bit of the output."""
    values += np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
