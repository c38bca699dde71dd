"""Random numbers that depend on (seed, step, purpose, slot), and never on the rank."""

import zlib
from functools import lru_cache

import numpy as np


def generator(seed: int, purpose: str, *place: int) -> np.random.Generator:
    """A stream of its own for each purpose and place, where a place is such as (step, slot)."""
    return np.random.Generator(np.random.SFC64([seed, zlib.crc32(purpose.encode()), len(place), *place]))


@lru_cache(maxsize=8)
def _order(seed: int, epoch: int, samples: int) -> np.ndarray:
    return generator(seed, "order", epoch).permutation(samples)


def shuffled(seed: int, step: int, slots: range, batch: int, samples: int) -> np.ndarray:
    """Which samples fill these slots. Epochs follow one another without a seam, so none is dropped or repeated."""
    start, stop = step * batch + slots.start, step * batch + slots.stop
    epochs = range(start // samples, (stop - 1) // samples + 1)
    return np.concatenate([_order(seed, e, samples)[max(0, start - e * samples) : stop - e * samples] for e in epochs])
