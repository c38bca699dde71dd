"""Writes a store: plan, fill the shards in any order on threads and MPI ranks, finish.

Each finished shard leaves a receipt, from which an interrupted conversion continues.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from datastore.common.communicator import Communicator, SingleProcess, on_leader, together
from datastore.common.errors import InputError, Stopped
from datastore.common.locking import locked
from datastore.common.version import VERSION
from datastore.convert import manifest, repair, target
from datastore.convert.computed import Computed
from datastore.convert.filler import Filler, memory_per_thread
from datastore.convert.selection import Selection
from datastore.convert.summaries import Receipt
from datastore.format.metadata import Provenance
from datastore.format.shards import EMPTY, ShardedArray
from datastore.format.store import LOCK, Store
from datastore.format.verify import Fault, faults


class Origin(Protocol):
    """Where a store's values come from: the user's files, or a computation."""

    #: The files' paths or the computation's name.
    names: list[str]
    #: What the store must not replace or hold.
    inputs: list[Path]

    def fingerprint(self) -> str:
        """The same for the same command on the same sources."""

    def open(self, scratch: Path) -> Selection:
        """The frames to write. `scratch` is a folder in which to unpack archives."""


@dataclass
class WriteOptions:
    """How a store gets written; none of it changes the values."""

    team: Communicator = field(default_factory=SingleProcess)
    threads: int = 1
    overwrite: bool = False
    #: None gives shards of 16 MiB.
    shard_bytes: int | None = None
    #: Told the number of frames done, and of all frames, in this rank's share.
    progress: Callable[[int, int], None] = lambda done, total: None
    #: Gives the reason to stop, once there is one.
    stop: Callable[[], str | None] = lambda: None
    compress: bool = False


class Written(NamedTuple):
    """The number of shards of `fields` that a call wrote, and what the user should know about it."""

    shards: int
    notes: list[str]


@dataclass
class _Plan:
    """The shards of the staged `fields` that are still to be written."""

    folder: Path
    fingerprint: str
    selection: Selection
    fields: ShardedArray
    todo: list[int]
    notes: list[str]
    #: What a repair mends; empty for a new store.
    faults: list[Fault] = field(default_factory=list)


def write(origin: Origin, path: Path, options: WriteOptions | None = None) -> Written:
    """Creates, continues or repairs the store at `path`. Every member of the team calls this."""
    options = options or WriteOptions()
    with ExitStack() as locks:
        plan = on_leader(options.team, lambda: _prepare(origin, path, options, locks))
        if isinstance(plan, Written):
            return plan
        filler = Filler(path, plan.selection, plan.fields, options.stop, options.progress)
        shares = together(options.team, lambda: filler.fill(plan.todo, options.team, options.threads))
        written = {shard: receipt for share in shares for shard, receipt in share.items()}
        if len(written) < len(plan.todo):
            done = plan.fields.shards - len(plan.todo) + len(written)
            raise Stopped(f"stopped with {done} of {plan.fields.shards} shards of {path} written", done)
        return Written(len(written), plan.notes + on_leader(options.team, lambda: _finish(origin, plan, written)))


def check_target(origin: Origin, path: Path, overwrite: bool) -> str:
    """Refuses a path that holds anything but this origin's store, or a store to overwrite. Gives the fingerprint."""
    target.check(path, origin.inputs, replacing=overwrite)
    fingerprint = origin.fingerprint()
    if not overwrite and target.is_finished(path) and Store(path).meta.provenance.fingerprint != fingerprint:
        raise InputError(
            f"{path} already holds a store, made from other or changed sources or options. "
            "Choose a new name, or pass --overwrite to replace it."
        )
    return fingerprint


def is_complete(origin: Origin, path: Path) -> bool:
    """Whether `path` holds this origin's store, up to date and intact. It reads every shard."""
    if not target.is_finished(path):
        return False
    store = Store(path)
    same = store.meta.provenance.fingerprint == origin.fingerprint()
    return same and not _outdated(store, origin) and not faults(store)


def _upstream(origin: Origin) -> str | None:
    return origin.upstream if isinstance(origin, Computed) else None


def _outdated(store: Store, origin: Origin) -> bool:
    return store.meta.provenance.upstream != _upstream(origin)


def _claim(folder: Path, locks: ExitStack) -> None:
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        locks.callback(_remove_if_empty, folder)
    locks.enter_context(locked(folder / LOCK, f"{folder} is being written by another conversion"))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _prepare(origin: Origin, path: Path, options: WriteOptions, locks: ExitStack) -> _Plan | Written:
    """What is left to write, or the result if nothing is."""
    fingerprint = check_target(origin, path, options.overwrite)
    _claim(path, locks)
    if not target.is_finished(path) and target.is_finished(target.staging(path)):
        target.install(path)  # the last attempt was killed while it moved its files
        target.clear_work(path)
    if options.overwrite or not target.is_finished(path):
        return _begin(origin, path, fingerprint, options, [])
    store = Store(path)
    if store.meta.provenance.fingerprint != fingerprint:
        raise InputError(f"another conversion has just finished {path}")
    if _outdated(store, origin):
        return _again(origin, store, options, "Computed again, since what it was computed from has changed.")
    found = faults(store, options.threads)
    if not found:
        if (target.read_plan(path) or {}).get("fingerprint") == fingerprint:
            target.clear_work(path)
        if options.compress and not store.fields.compressed:
            raise InputError(f"{path} already holds this data, uncompressed. Pass --overwrite to compress it.")
        return Written(0, ["The store was already complete and intact."])
    bad = [fault for fault in found if fault.array == "fields" and fault.shard is not None]
    if bad and isinstance(origin, Computed):  # on another node, a chaotic flow would not join up with the other shards
        return _again(origin, store, options, f"Computed again, since {bad[0].file} was {bad[0].problem}.")
    return _begin_repair(origin, store, found)


def _again(origin: Origin, store: Store, options: WriteOptions, why: str) -> _Plan:
    target.check(store.path, origin.inputs, replacing=True)
    options = replace(options, compress=options.compress or store.fields.compressed)
    return _begin(origin, store.path, store.meta.provenance.fingerprint, options, [why])


def _begin(origin: Origin, folder: Path, fingerprint: str, options: WriteOptions, notes: list[str]) -> _Plan:
    wanted = {
        "sources": origin.names,
        "fingerprint": fingerprint,
        "shard_bytes": options.shard_bytes,
        "compress": options.compress,
    }
    earlier = target.read_plan(folder)
    if earlier and earlier["sources"] != origin.names and not options.overwrite:
        raise InputError(
            f"{folder} holds an unfinished conversion of {earlier['sources'][0]}. "
            "Choose a new name, or pass --overwrite to discard it."
        )
    if earlier != wanted:
        target.clear_work(folder)
        target.write_plan(folder, wanted)
        if earlier:
            notes.append("The sources or options changed since the last attempt, so it began again.")
    try:
        selection = origin.open(target.scratch(folder))
        fields = manifest.plan_fields(target.staging(folder), selection.layout, options.shard_bytes, options.compress)
        _check_room(fields, folder)
    except InputError:
        if earlier != wanted:
            target.clear_work(folder)
        raise
    todo = list(range(fields.shards))
    if not selection.source.sequential:  # frames that are computed in order must all be computed again anyway
        todo = [shard for shard in todo if not _is_staged(folder, fields, shard)]
    if len(todo) < fields.shards:
        notes.append(f"Continued from {fields.shards - len(todo)} of {fields.shards} finished shards.")
    return _Plan(folder, fingerprint, selection, fields, todo, notes)


def _begin_repair(origin: Origin, store: Store, found: list[Fault]) -> _Plan:
    folder, fingerprint = store.path, store.meta.provenance.fingerprint
    if links := [fault.file for fault in found if fault.file.is_symlink()]:
        raise InputError(f"{links[0]} is a link to a missing or damaged file. Restore that file, or delete the link.")
    target.clear_work(folder)
    target.write_plan(folder, {"sources": origin.names, "fingerprint": fingerprint, "shard_bytes": "as the store's"})
    selection = origin.open(target.scratch(folder))
    layout = selection.layout
    if (layout.frames, len(layout.channels), *layout.space) != store.shape:
        raise repair.source_changed(store)
    fields = ShardedArray(target.staging(folder) / "fields", store.fields.metadata)
    todo = [fault.shard for fault in found if fault.array == "fields" and fault.shard is not None]
    notes = [f"Repaired {fault.file}, which was {fault.problem}." for fault in found]
    return _Plan(folder, fingerprint, selection, fields, todo, notes, found)


def _is_staged(folder: Path, fields: ShardedArray, shard: int) -> bool:
    receipt = target.receipt(folder, shard)
    return receipt.exists() and (fields.file(shard).exists() or Receipt.load(receipt).file_digest == EMPTY)


def _check_room(fields: ShardedArray, folder: Path) -> None:
    if memory_per_thread(fields) > psutil.virtual_memory().total:
        raise InputError(
            f"a shard of frames of shape {fields.shape[1:]} needs {memory_per_thread(fields) / 2**30:,.1f} GiB, "
            "more than this machine has. Check the source, or use --stride, --crop or a smaller --shard-mb."
        )
    needed = fields.frame_bytes * fields.shape[0] - sum(file.stat().st_size for file in fields.path.glob("c.*"))
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{folder} needs {needed / 2**20:,.0f} MiB, but its disk has {free / 2**20:,.0f} MiB free.")


def _finish(origin: Origin, plan: _Plan, written: dict[int, Receipt]) -> list[str]:
    """Puts what was staged in its place. Returns notes for the user."""
    folder, layout, notes = plan.folder, plan.selection.layout, []
    if plan.faults:
        repair.repair(Store(folder), plan.selection, plan.faults, written)
    else:
        if origin.fingerprint() != plan.fingerprint:
            raise InputError("the sources changed during the conversion. Run it again once they are complete.")
        provenance = Provenance(
            sources=origin.names,
            fingerprint=plan.fingerprint,
            upstream=_upstream(origin),
            created=time.strftime("%F %T %z"),
            format=layout.format,
            notes=layout.notes,
            version=VERSION,
        )
        receipts = [written.get(s) or Receipt.load(target.receipt(folder, s)) for s in range(plan.fields.shards)]
        old = Store(folder) if target.is_finished(folder) else None
        notes = manifest.commit(plan.fields, plan.selection, receipts, provenance, old)
        target.install(folder)
    target.clear_work(folder)
    return notes
