"""Mends a damaged store, of any version, with shards that have been written again from its source."""

import numpy as np

from datastore.common import atomic_io
from datastore.common.errors import InputError
from datastore.convert import manifest, target
from datastore.convert.selection import Selection
from datastore.convert.summaries import Receipt, Summary
from datastore.format import version_1
from datastore.format.digests import array_digest
from datastore.format.shards import EMPTY, ShardedArray
from datastore.format.statistics import frame_moments
from datastore.format.store import Store
from datastore.format.verify import Fault


def repair(store: Store, selection: Selection, found: list[Fault], staged: dict[int, Receipt]) -> None:
    """Replaces what is at fault, once the store is known to come out as it was. `staged` are new shards of `fields`."""
    fields = store.fields
    digests = [staged[shard].file_digest if shard in staged else old for shard, old in enumerate(fields.digests)]
    arrays = {"fields": _staged(store, "fields", digests)}

    def read(shard: int) -> np.ndarray:
        frames, *region = fields.box(shard)
        return (arrays["fields"] if shard in staged else fields).read(frames.start, frames.stop, region)

    summary = Summary.joined([Summary.of(read(shard), fields, shard) for shard in range(fields.shards)], fields)
    values = {name: variable.values for name, variable in manifest.variables(selection.layout, summary).items()}
    if store.meta.content is None:
        same = array_digest(summary.digests) == store.meta.values_digest
    else:
        moments = np.concatenate([frame_moments(read(shard))[1:] for shard in range(fields.shards)], axis=1)
        values["frame_mean"], values["frame_variance"] = moments
        content = version_1.content(moments, store.meta.transposition, values.get("label"), values.get("trajectory"))
        same = content == store.meta.content
    for name in {fault.array for fault in found if fault.shard is not None} - {"fields"}:
        arrays[name] = _staged(store, name, [])
        if name == "constants":
            constants = manifest.write_constants(arrays[name], selection)
            same = same and array_digest(constants.digests) == store.meta.constants_digest
        else:
            manifest.write_whole(arrays[name], values[name])
    if not same:
        raise source_changed(store)
    _put_in_place(store, arrays, found)


def source_changed(store: Store) -> InputError:
    """The error for a source that has the store's fingerprint but not its values."""
    return InputError(f"the source no longer gives the values of {store.path}. Pass --overwrite to replace the store.")


def _staged(store: Store, name: str, digests: list[str]) -> ShardedArray:
    return ShardedArray(target.staging(store.path) / name, store.arrays[name].metadata, digests)


def _put_in_place(store: Store, arrays: dict[str, ShardedArray], found: list[Fault]) -> None:
    """zarrs orders a shard's chunks as its threads finish, so the same values may have a new digest."""
    digests = {name: list(listed) for name, listed in store.meta.manifest.items()}
    for fault in found:
        if fault.shard is None:
            store.arrays[fault.array].write_metadata()
            continue
        digests[fault.array][fault.shard] = arrays[fault.array].digests[fault.shard]
        if digests[fault.array][fault.shard] == EMPTY:
            atomic_io.remove(fault.file)
        else:
            target.move_up(store.path, [f"{fault.array}/{fault.file.name}"])
    store.update_attributes({"manifest": digests})
