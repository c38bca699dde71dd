"""The loader: windows, crops and shuffled items, served from a bounded cache of decoded frames."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from datastore.format.shards import crop
from datastore.format.splits import starts
from datastore.format.store import Store

_BLOCK_BYTES = 1 << 20
_PARALLEL_BYTES = 4 << 20


class Loader:
    """Reads one split of a store, from any number of threads.

    The cache admits the split's first `limit` bytes and never evicts. Under shuffled epochs no policy hits more
    often, and a cached window can be handed out as a view, without a copy. Callers must not write to what they get.

    With `standardise` = (mean, std) per channel, values come as float32 (x - mean) / std and are cached that way.
    Missing values stay NaN.
    """

    def __init__(
        self,
        store: Store,
        split: str = "train",
        limit: int = 1 << 30,
        standardise: tuple[np.ndarray, np.ndarray] | None = None,
        threads: int = 1,
    ) -> None:
        self._fields = fields = store.fields
        self._affine = None
        if standardise is not None:
            mean, std = (np.asarray(a, np.float32).reshape(-1, *[1] * len(store.space)) for a in standardise)
            self._affine = (mean, 1 / std)
        self._dtype = fields.dtype if standardise is None else np.dtype(np.float32)
        frame_bytes = fields.frame_bytes // fields.dtype.itemsize * self._dtype.itemsize
        self._block = fields.chunk[0] * max(1, _BLOCK_BYTES // (fields.chunk[0] * frame_bytes))
        admitted = np.unique(starts(store.split(split), 1) // self._block)[: limit // (self._block * frame_bytes)]
        self._slots = np.full(-(-len(store) // self._block), -1)
        self._slots[admitted] = np.arange(len(admitted))
        self._cache = np.empty((len(admitted) * self._block, *fields.shape[1:]), self._dtype)
        self._filled = np.zeros(len(self._slots), bool)
        self._locks = [threading.Lock() for _ in range(64)]
        self._pool = ThreadPoolExecutor(threads) if threads > 1 and frame_bytes >= _PARALLEL_BYTES else None

    @property
    def cached_bytes(self) -> int:
        """The size of what has been read into the cache so far."""
        return int(self._filled.sum()) * self._cache[: self._block].nbytes

    def window(self, start: int, length: int, region: Sequence[slice] = ()) -> np.ndarray:
        """(length, channel, *space) from frame `start`, optionally cut to one slice per space axis."""
        stop = start + length
        if not 0 <= start < stop <= self._fields.shape[0]:
            return self._fields.read(start, stop, region)  # which explains the mistake
        blocks = np.arange(start // self._block, (stop - 1) // self._block + 1)
        self._fill(blocks)
        if (self._slots[blocks] >= 0).all():
            first = self._slots[blocks[0]] * self._block + start % self._block
            return crop(self._cache[first : first + length], region)
        out = np.empty((length, *crop(np.broadcast_to(0, self._fields.shape[1:]), region).shape), self._dtype)

        def copy(block: int) -> None:
            low, high = max(start, block * self._block), min(stop, (block + 1) * self._block)
            if self._slots[block] < 0:
                self._fields.read(low, high, region, out[low - start : high - start], self._affine)
            else:
                out[low - start : high - start] = self.window(low, high - low, region)

        list((self._pool.map if self._pool else map)(copy, blocks.tolist()))
        return out

    def items(self, frames: np.ndarray) -> np.ndarray:
        """(len(frames), channel, *space): single frames, in any order."""
        blocks, offsets = np.divmod(frames, self._block)
        self._fill(blocks)
        slots = self._slots[blocks]
        if (slots >= 0).all():
            return self._cache.take(slots * self._block + offsets, axis=0)
        return np.concatenate([self.window(frame, 1) for frame in frames.tolist()])

    def _fill(self, blocks: np.ndarray) -> None:
        def load(block: int) -> None:
            with self._locks[block % len(self._locks)]:
                if not self._filled[block]:
                    start, first = block * self._block, self._slots[block] * self._block
                    count = min(self._block, self._fields.shape[0] - start)
                    self._fields.read(start, start + count, (), self._cache[first : first + count], self._affine)
                    self._filled[block] = True

        missing = blocks[(self._slots[blocks] >= 0) & ~self._filled[blocks]]
        if len(missing):
            list((self._pool.map if self._pool else map)(load, np.unique(missing).tolist()))
