"""Checks every shard of a store against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from datastore.common.atomic_io import file_digest
from datastore.format.store import Store


class Fault(NamedTuple):
    array: str
    shard: int
    file: Path
    problem: str


def faults(store: Store, threads: int = 1, skip: str | None = None) -> list[Fault]:
    """The shards that are missing or damaged, in every array but `skip`."""

    def check(name: str, shard: int) -> Fault | None:
        file = store.arrays[name].file(shard)
        if not file.exists():
            return Fault(name, shard, file, "missing")
        intact = file_digest(file) == store.attrs["manifest"][name][shard]
        return None if intact else Fault(name, shard, file, "damaged")

    shards = [(name, shard) for name, array in store.arrays.items() if name != skip for shard in range(array.shards)]
    with ThreadPoolExecutor(threads) as pool:
        return [fault for fault in pool.map(lambda pair: check(*pair), shards) if fault]
