"""Reads a source and writes the shards of a store's fields, on one rank's threads."""

import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from datastore.common.communicator import Communicator
from datastore.common.errors import InputError
from datastore.convert import target
from datastore.convert.selection import Selection
from datastore.convert.summaries import Problem, Receipt, Summary, first_problem
from datastore.format.shards import Box, ShardedArray

#: The memory that one process's threads may take together.
_BUFFER_BYTES = 512 << 20
#: Neighbouring slabs of a frame are read together, up to this size. In a source whose axes are in another order, or
#: that is compressed, a thin slab costs nearly as much to read as a thick one.
_READ_BYTES = 128 << 20
#: Beside what was read, a shard is in memory on its own, as zarrs's copy of that, and encoded.
_COPIES = 3


def _shard_bytes(fields: ShardedArray) -> int:
    return math.prod(fields.shard_shape) * fields.dtype.itemsize


def _slabs_per_read(fields: ShardedArray) -> int:
    return max(1, min(fields.slabs, _READ_BYTES // _shard_bytes(fields)))


def memory_per_thread(fields: ShardedArray) -> int:
    """The bytes that one thread needs to write this array, apart from the reader's own."""
    return (_slabs_per_read(fields) + _COPIES) * _shard_bytes(fields)


class Filler:
    """Fills the staged `fields` of the store in `folder`. `stop` and `progress` are those of `WriteOptions`."""

    def __init__(
        self,
        folder: Path,
        selection: Selection,
        fields: ShardedArray,
        stop: Callable[[], str | None],
        progress: Callable[[int, int], None],
    ) -> None:
        self._folder, self._selection, self._fields = folder, selection, fields
        self._stop, self._progress = stop, progress
        self._sequential = selection.source.sequential
        self._receipts: dict[int, Receipt] = {}
        self._done = self._total = 0
        self._counting = threading.Lock()
        self._failed = threading.Event()

    def fill(self, shards: list[int], team: Communicator, threads: int) -> dict[int, Receipt]:
        """Writes this rank's share of `shards`. Returns a receipt for each that it finished before any stop."""
        fields, together = self._fields, _slabs_per_read(self._fields)
        groups = itertools.groupby(shards, lambda shard: (shard // fields.slabs, shard % fields.slabs // together))
        mine = [list(group) for _, group in groups][team.rank :: team.size]
        self._total = sum(len(fields.frames(shard)) for group in mine for shard in group)
        if self._sequential:  # on another thread, torch would start a second team of threads, and both would be slower
            list(map(self._fill_group, mine))
        else:
            with ThreadPoolExecutor(max(1, min(threads, _BUFFER_BYTES // memory_per_thread(fields)))) as pool:
                list(pool.map(self._fill_group, mine))
        return self._receipts

    def _fill_group(self, shards: list[int]) -> None:
        """One shard of whole frames, or some slabs of one frame."""
        first, last = self._fields.box(shards[0]), self._fields.box(shards[-1])
        box = tuple(slice(low.start, high.stop) for low, high in zip(first, last, strict=True))
        try:
            block = self._read(box, len(shards))
            if block is None:
                return
            for shard in shards:
                cuts = zip(self._fields.box(shard), box, strict=True)
                inside = tuple(slice(cut.start - whole.start, cut.stop - whole.start) for cut, whole in cuts)
                self._write(shard, np.ascontiguousarray(block[inside]))
        except BaseException:
            self._failed.set()
            raise

    def _read(self, box: Box, slabs: int) -> np.ndarray | None:
        """None if the work is to stop. Computed frames come slowly, so each chunk of them is counted and checked."""
        frames = range(box[0].start, box[0].stop)
        step = self._fields.chunk[0] if self._sequential else len(frames)
        blocks = []
        for offset in range(0, len(frames), step):
            if self._failed.is_set() or self._stop():
                return None
            part = frames[offset : offset + step]
            blocks.append(self._selection.read(part, box[2:]))
            if self._sequential:
                self._refuse(part, first_problem(blocks[-1], self._selection.layout.masked))
                self._count(len(part) * slabs)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _write(self, shard: int, values: np.ndarray) -> None:
        summary = Summary.of(values, self._fields, shard)
        self._refuse(self._fields.frames(shard), summary.problem(values, self._selection.layout.masked))
        receipt = self._receipts[shard] = Receipt(self._fields.write(shard, values), summary)
        if self._sequential:
            return
        if self._fields.shards > 1:
            receipt.save(target.receipt(self._folder, shard))
        self._count(len(values))

    def _refuse(self, frames: range, problem: Problem | None) -> None:
        if problem is None:
            return
        message = f"{self._selection.where(frames[problem.frame], problem.channel)} holds {problem.what}."
        if problem.what == "NaN" and not self._sequential and self._selection.layout.space:
            message += " Pass --missing mask if they mark missing values."
        raise InputError(message)

    def _count(self, slabs_of_frames: int) -> None:
        with self._counting:
            self._done += slabs_of_frames
            self._progress(math.ceil(self._done / self._fields.slabs), math.ceil(self._total / self._fields.slabs))
