"""What is measured of each shard as it is written: its frames' moments and digests."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from datastore.common.atomic_io import replacing
from datastore.format.digests import frame_digests, slab_axis
from datastore.format.shards import ShardedArray
from datastore.format.statistics import Moments, frame_moments, pooled_moments


class Problem(NamedTuple):
    """Where a block holds "NaN" or "infinite values"."""

    frame: int
    channel: int
    what: str


def first_problem(values: np.ndarray, may_be_masked: bool) -> Problem | None:
    """The first infinity in (frame, channel, *space), or the first NaN unless that may mark a missing value."""
    bad = np.isinf(values) if may_be_masked else ~np.isfinite(values)
    if not bad.any():
        return None
    place = np.unravel_index(bad.argmax(), bad.shape)
    return Problem(int(place[0]), int(place[1]), "NaN" if np.isnan(values[place]) else "infinite values")


class Summary(NamedTuple):
    """Of some frames, or of one slab of a frame."""

    #: Each (frame, channel). Points have no moments of their own, so theirs are those of a whole shard.
    moments: Moments
    #: uint64 (frame,)
    digests: np.ndarray
    masked: bool

    @classmethod
    def of(cls, values: np.ndarray, array: ShardedArray, shard: int) -> Self:
        """Of the values of one shard. Their NaNs are given one bit pattern, in place, so that digests agree."""
        space = array.shape[2:]
        moments = frame_moments(values) if space else pooled_moments(values)
        masked = int(moments.known.sum()) < values.size
        if masked:
            np.copyto(values, np.nan, where=np.isnan(values))
        first_layer = array.box(shard)[2 + slab_axis(space)].start if space else 0
        return cls(moments, frame_digests(values, space, first_layer), masked)

    @classmethod
    def joined(cls, shards: Sequence["Summary"], array: ShardedArray) -> Self:
        """Of a whole array, from those of all its shards in order."""
        moments = Moments(*map(np.concatenate, zip(*(shard.moments for shard in shards), strict=True)))
        digests = np.concatenate([shard.digests for shard in shards])
        if array.slabs > 1:
            by_slab = (values.reshape(-1, array.slabs, values.shape[1]).swapaxes(0, 1) for values in moments)
            moments, digests = Moments(*by_slab).merged(), digests.reshape(-1, array.slabs).sum(1)
        return cls(moments, digests, any(shard.masked for shard in shards))

    def problem(self, values: np.ndarray, may_be_masked: bool) -> Problem | None:
        """`first_problem` of the values that this summarises, without a pass over them if they have none."""
        valid = np.isfinite(self.moments.mean).all() and (may_be_masked or not self.masked)
        return None if valid else first_problem(values, may_be_masked)


class Receipt(NamedTuple):
    """The proof that a shard is on disk, from which an interrupted conversion continues."""

    file_digest: str
    summary: Summary

    def save(self, path: Path) -> None:
        moments, digests, masked = self.summary
        with replacing(path) as scratch:
            np.savez(scratch, *moments, digests, masked, self.file_digest)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            *moments, digests, masked, file_digest = saved.values()
        return cls(str(file_digest), Summary(Moments(*moments), digests, bool(masked)))
