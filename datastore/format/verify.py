"""Checks every file of a store against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from datastore.common.atomic_io import file_digest, read_json
from datastore.common.errors import InputError
from datastore.format.shards import EMPTY
from datastore.format.store import Store


class Fault(NamedTuple):
    """A file that is "missing" or "damaged"."""

    array: str
    #: None for the array's zarr.json.
    shard: int | None
    file: Path
    problem: str


def faults(store: Store, threads: int = 1) -> list[Fault]:
    """The shards and the arrays' own metadata files that are missing or damaged."""

    def check(name: str, shard: int | None) -> Fault | None:
        array = store.arrays[name]
        file = array.path / "zarr.json" if shard is None else array.file(shard)
        if not file.exists():
            needed = shard is None or array.digests[shard] != EMPTY
            return Fault(name, shard, file, "missing") if needed else None
        try:
            intact = read_json(file) == array.metadata if shard is None else file_digest(file) == array.digests[shard]
        except InputError:
            intact = False
        return None if intact else Fault(name, shard, file, "damaged")

    files = [(name, shard) for name, array in store.arrays.items() for shard in (*range(array.shards), None)]
    with ThreadPoolExecutor(threads) as pool:
        return [fault for fault in pool.map(lambda pair: check(*pair), files) if fault]
