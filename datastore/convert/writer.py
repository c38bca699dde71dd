"""Writes a store: plan, fill the shards in any order on threads and MPI ranks, finish.

Each finished shard leaves a receipt, from which an interrupted conversion continues.
"""

import math
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from datastore.common.communicator import Communicator, SingleProcess, on_leader, together
from datastore.common.errors import InputError, Stopped
from datastore.common.locking import locked
from datastore.convert import manifest, repair, target
from datastore.convert.computed import Computed
from datastore.convert.selection import Selection
from datastore.convert.summaries import Problem, Receipt, Summary, first_problem
from datastore.format.metadata import Provenance
from datastore.format.shards import EMPTY, ShardedArray
from datastore.format.store import LOCK, Store
from datastore.format.verify import Fault, faults

#: The memory that one process's threads may take together for the shards that they are writing.
_BUFFER_BYTES = 600 << 20
#: A shard is in memory as our values, as zarrs's copy of them, and encoded.
_COPIES = 3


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
    #: None gives shards of 32 MiB, and cuts a frame into slabs only above 64 MiB.
    shard_bytes: int | None = None
    #: Told the number of frames done, and of all frames, in this rank's share.
    progress: Callable[[int, int], None] = lambda done, total: None
    #: Gives the reason to stop, once there is one.
    stop: Callable[[], str | None] = lambda: None
    compress: bool = False


Job = WriteOptions


@dataclass
class Written:
    """The number of shards of `fields` that a call wrote, and what the user should know about it."""

    shards: int
    notes: list[str]

    def __getitem__(self, key: str) -> Any:
        return self.notes if key == "notes" else self.shards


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
        written = sum(together(options.team, lambda: _Filler(plan, options).run()))
        if written < len(plan.todo):
            done = plan.fields.shards - len(plan.todo) + written
            raise Stopped(f"stopped with {done} of {plan.fields.shards} shards of {path} written", done)
        return Written(written, plan.notes + on_leader(options.team, lambda: _finish(origin, plan)))


def check_target(origin: Origin, path: Path, overwrite: bool) -> str:
    """Refuses a path that holds anything but this origin's store, or a store to overwrite. Gives the fingerprint."""
    target.check(
        path,
        getattr(origin, "inputs", None) or [Path(n) for n in origin.names if n.startswith("/")],
        replacing=overwrite,
    )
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
    target.check(
        store.path,
        getattr(origin, "inputs", None) or [Path(n) for n in origin.names if n.startswith("/")],
        replacing=True,
    )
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


def _shard_bytes(fields: ShardedArray) -> int:
    return math.prod(fields.shard_shape) * fields.dtype.itemsize


def _check_room(fields: ShardedArray, folder: Path) -> None:
    if _COPIES * _shard_bytes(fields) > psutil.virtual_memory().total:
        raise InputError(
            f"one shard of frames of shape {fields.shape[1:]} takes {_shard_bytes(fields) / 2**30:,.1f} GiB, over a "
            "third of this machine's memory. Check the source, or use --stride, --crop or a smaller --shard-mb."
        )
    needed = fields.frame_bytes * fields.shape[0] - sum(file.stat().st_size for file in fields.path.glob("c.*"))
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{folder} needs {needed / 2**20:,.0f} MiB, but its disk has {free / 2**20:,.0f} MiB free.")


class _Filler:
    """Writes one rank's share of a plan's shards."""

    def __init__(self, plan: _Plan, options: WriteOptions) -> None:
        self._plan, self._options = plan, options
        self._mine = plan.todo[options.team.rank :: options.team.size]
        self._total = sum(len(plan.fields.frames(shard)) for shard in self._mine)
        self._done = 0
        self._counting = threading.Lock()
        self._failed = threading.Event()

    def run(self) -> int:
        """Returns the number of shards that it finished."""
        if self._plan.selection.source.sequential:
            # On another thread, torch would start a second team of threads, and both would run slower.
            return sum(map(self._write, self._mine))
        affordable = _BUFFER_BYTES // (_COPIES * _shard_bytes(self._plan.fields))
        with ThreadPoolExecutor(max(1, min(self._options.threads, affordable))) as pool:
            return sum(pool.map(self._write, self._mine))

    def _write(self, shard: int) -> bool:
        """False if the work was stopped first, or another shard has failed."""
        fields, selection = self._plan.fields, self._plan.selection
        try:
            values = self._read(shard)
            if values is None:
                return False
            summary = Summary.of(values, fields, shard)
            if problem := summary.problem(values, selection.layout.masked):
                raise self._refusal(fields.frames(shard), problem)
            Receipt(fields.write(shard, values), summary).save(target.receipt(self._plan.folder, shard))
        except BaseException:
            self._failed.set()
            raise
        if not selection.source.sequential:
            self._count(len(values))
        return True

    def _read(self, shard: int) -> np.ndarray | None:
        """Files are read a shard at a time. Computed frames come slowly, so each chunk of them may be the last."""
        fields, selection = self._plan.fields, self._plan.selection
        frames, region = fields.frames(shard), fields.box(shard)[2:]
        step = fields.chunk[0] if selection.source.sequential else len(frames)
        blocks = []
        for offset in range(0, len(frames), step):
            if self._failed.is_set() or self._options.stop():
                return None
            part = frames[offset : offset + step]
            blocks.append(selection.read(part, *([region] if fields.slabs > 1 else [])))
            if selection.source.sequential:
                if problem := first_problem(blocks[-1], selection.layout.masked):
                    raise self._refusal(part, problem)
                self._count(len(part))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _refusal(self, frames: range, problem: Problem) -> InputError:
        selection = self._plan.selection
        message = f"{selection.where(frames[problem.frame], problem.channel)} holds {problem.what}."
        if problem.what == "NaN" and not selection.source.sequential:
            message += " Pass --missing mask if they mark missing values."
        return InputError(message)

    def _count(self, frames: int) -> None:
        slabs = self._plan.fields.slabs
        with self._counting:
            self._done += frames
            self._options.progress(math.ceil(self._done / slabs), math.ceil(self._total / slabs))


def _finish(origin: Origin, plan: _Plan) -> list[str]:
    """Puts what was staged in its place. Returns notes for the user."""
    folder, layout, notes = plan.folder, plan.selection.layout, []
    if plan.faults:
        repair.repair(Store(folder), plan.selection, plan.faults)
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
            version=version("eddyline"),
        )
        receipts = [Receipt.load(target.receipt(folder, shard)) for shard in range(plan.fields.shards)]
        old = Store(folder) if target.is_finished(folder) else None
        notes = manifest.commit(plan.fields, plan.selection, receipts, provenance, old)
        target.install(folder)
    target.clear_work(folder)
    return notes
