"""Writes a store: plan, fill the shards in any order, finish.

The group's zarr.json is written last, so no reader opens a store that is not whole. Each finished shard leaves a
receipt, from which an interrupted conversion continues.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from datastore.common import atomic_io
from datastore.common.communicator import Communicator, SingleProcess, on_leader, together
from datastore.common.errors import InputError, Stopped
from datastore.common.locking import is_lease
from datastore.convert import manifest
from datastore.convert.selection import Selection
from datastore.format.digests import frame_digests
from datastore.format.shards import SHARD_BYTES, ShardedArray
from datastore.format.statistics import frame_moments
from datastore.format.store import LOCK, WORK, Store
from datastore.format.verify import faults

_BLOCK_BYTES = 8 << 20
_BUFFER_BYTES = 1 << 30


class Origin(Protocol):
    """Where a store's values come from: the user's files, or a simulation."""

    #: The files' paths or the simulation's name.
    names: list[str]

    def fingerprint(self) -> str:
        """Changes whenever the values would."""

    def open(self, scratch: Path) -> Selection: ...


@dataclass
class Job:
    """How a store gets written; none of it changes the values."""

    team: Communicator = field(default_factory=SingleProcess)
    threads: int = 1
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    #: Told the number of frames done, and of all frames, in this rank's share.
    progress: Callable[[int, int], None] = lambda done, total: None
    #: Gives the reason to stop, once there is one.
    stop: Callable[[], str | None] = lambda: None


@dataclass
class _Plan:
    folder: Path
    fingerprint: str
    selection: Selection | None
    fields: ShardedArray
    todo: list[int]
    #: For a repair: the digests that the rewritten shards must have.
    expected: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def write(origin: Origin, path: Path, job: Job | None = None) -> dict[str, Any]:
    """Creates, continues or repairs the store at `path`. Every member of the team calls this."""
    job = job or Job()
    with ExitStack() as locks:
        plan = on_leader(job.team, lambda: _prepare(origin, path, job, locks))
        written = sum(together(job.team, lambda: _fill(plan, job)))
        if written < len(plan.todo):
            done = plan.fields.shards - len(plan.todo) + written
            raise Stopped(f"stopped with {done} of {plan.fields.shards} shards of {path} written", done)
        on_leader(job.team, lambda: _finish(origin, plan, path))
    return {"written": written, "notes": plan.notes}


def check_target(origin: Origin, path: Path, overwrite: bool) -> str:
    """Refuses a path that holds anything but this origin's store, or a store to overwrite. Gives the fingerprint."""
    ours = (path / WORK).exists() or (path / "zarr.json").exists()
    if path.exists() and not ours and (not path.is_dir() or any(not is_lease(entry.name) for entry in path.iterdir())):
        raise InputError(f"{path} exists and is not a store. Choose a new name; the store is the last argument.")
    fingerprint = origin.fingerprint()
    if (
        (path / "zarr.json").exists()
        and Store(path).attrs["provenance"]["fingerprint"] != fingerprint
        and not overwrite
    ):
        raise InputError(
            f"{path} already holds a store, made from other or changed sources or options. "
            "Choose a new name, or pass --overwrite to replace it."
        )
    return fingerprint


def _claim(folder: Path, locks: ExitStack) -> None:
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)

    def tidy() -> None:
        if created and folder.exists() and not any(folder.iterdir()):
            folder.rmdir()

    locks.callback(tidy)
    locks.enter_context(atomic_io.locked(folder / LOCK, f"{folder} is being written by another conversion"))


def _prepare(origin: Origin, path: Path, job: Job, locks: ExitStack) -> _Plan:
    fingerprint = check_target(origin, path, job.overwrite)
    _claim(path, locks)
    if not (path / "zarr.json").exists():
        return _begin(origin, path, fingerprint, job)
    store = Store(path)
    if job.overwrite:  # the old store stays until the new one is whole
        beside = path.resolve().with_name(f".{path.resolve().name}.new")
        _claim(beside, locks)
        return _begin(origin, beside, fingerprint, job)
    if store.attrs["provenance"]["fingerprint"] != fingerprint:
        raise InputError(f"another conversion has just finished {path}")
    atomic_io.remove_partial(path)
    found = faults(store, job.threads)
    todo = [fault.shard for fault in found if fault.array == "fields"]
    notes = [f"Repaired {fault.file}, which was {fault.problem}." for fault in found]
    selection = origin.open(path / WORK / "sources") if found else None
    notes = notes or ["The store was already complete and intact."]
    return _Plan(path, fingerprint, selection, store.fields, todo, store.attrs["manifest"]["fields"], notes)


def _clear(folder: Path) -> None:
    """Empties an unfinished store. The work folder goes last, since it marks the folder as ours."""
    for entry in sorted(folder.iterdir(), key=lambda entry: (entry.name == WORK, entry.name != "zarr.json")):
        if not is_lease(entry.name):
            atomic_io.remove(entry)


def _begin(origin: Origin, folder: Path, fingerprint: str, job: Job) -> _Plan:
    record = folder / WORK / "plan.json"
    wanted = {"sources": origin.names, "fingerprint": fingerprint, "shard_bytes": job.shard_bytes}
    earlier = atomic_io.read_json(record) if record.exists() else None
    notes = []
    if earlier and earlier["sources"] != origin.names and not job.overwrite:
        raise InputError(
            f"{folder} holds an unfinished conversion of {earlier['sources'][0]}. "
            "Choose a new name, or pass --overwrite to discard it."
        )
    if earlier != wanted:
        _clear(folder)
        notes += ["The sources or options changed since the last attempt, so it began again."] if earlier else []
    atomic_io.remove_partial(folder)
    atomic_io.write_json(record, wanted)
    try:
        selection = origin.open(folder / WORK / "sources")
        layout = selection.layout
        shape = (layout.frames, len(layout.channels), *layout.space)
        fields = ShardedArray.plan(folder / "fields", shape, layout.dtype, job.shard_bytes)
        _check_room(fields, folder)
    except InputError:
        if earlier != wanted:
            _clear(folder)
        raise
    # Computed frames are all written again. They are computed again anyway, and on another node a chaotic flow would
    # not join up with the shards from before.
    afresh = selection.source.sequential
    todo = [s for s in range(fields.shards) if afresh or not (_receipt(folder, s).exists() and fields.file(s).exists())]
    if len(todo) < fields.shards:
        notes.append(f"Continued from {fields.shards - len(todo)} of {fields.shards} finished shards.")
    return _Plan(folder, fingerprint, selection, fields, todo, notes=notes)


def _check_room(fields: ShardedArray, folder: Path) -> None:
    if fields.frame_bytes > psutil.virtual_memory().total / 3:
        raise InputError(
            f"one frame of shape {fields.shape[1:]} takes {fields.frame_bytes / 2**30:,.1f} GiB, over a third of this "
            "machine's memory. Check the source, or use --stride or --crop."
        )
    needed = fields.frame_bytes * fields.shape[0] - sum(file.stat().st_size for file in fields.path.glob("c.*"))
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{folder} needs {needed / 2**20:,.0f} MiB, but its disk has {free / 2**20:,.0f} MiB free.")


def _receipt(folder: Path, shard: int) -> Path:
    return folder / WORK / f"shard-{shard}.npz"


class _Abandoned(Exception):
    """Ends the writing of a shard when the conversion stops or another shard has failed."""


def _fill(plan: _Plan, job: Job) -> int:
    """Writes this rank's shards, and returns how many it finished."""
    if plan.selection is None:
        return 0
    selection, fields = plan.selection, plan.fields
    mine = plan.todo[job.team.rank :: job.team.size]
    total = sum(len(fields.frames(shard)) for shard in mine)
    sequential = selection.source.sequential
    per_block = fields.chunk[0] * (1 if sequential else max(1, _BLOCK_BYTES // (fields.chunk[0] * fields.frame_bytes)))
    done: list[int] = []
    failed: list[int] = []

    def blocks(frames: range, moments: list[Any]) -> Iterator[np.ndarray]:
        for offset in range(0, len(frames), per_block):
            if failed or job.stop():
                raise _Abandoned
            part = frames[offset : offset + per_block]
            block = selection.read(part)
            found = frame_moments(block)
            moments.append((*found, frame_digests(block)))
            for frame, channel in np.argwhere(
                ~np.isfinite(found.mean) | ((found.known < block[0, 0].size) & (not selection.layout.masked))
            ):
                raise InputError(f"{selection.where(part[frame], channel)} holds NaN or infinite values")
            yield block
            done.append(len(part))
            job.progress(sum(done), total)

    def one(shard: int) -> bool:
        moments: list[Any] = []
        try:
            digest = fields.write(shard, blocks(fields.frames(shard), moments))
            if plan.expected is None:
                known, mean, variance, frames = map(np.concatenate, zip(*moments, strict=True))
                with atomic_io.replacing(_receipt(plan.folder, shard)) as scratch:
                    np.savez(scratch, digest=digest, mean=mean, variance=variance, known=known, frames=frames)
            elif digest != plan.expected[shard]:
                fields.file(shard).unlink()
                raise InputError(f"the source no longer gives the values of {fields.file(shard)}; use --overwrite")
        except _Abandoned:
            return False
        except BaseException:
            failed.append(shard)
            raise
        return True

    if sequential:  # on another thread, torch would start a second team of threads, and both would run slower
        return sum(map(one, mine))
    with ThreadPoolExecutor(max(1, min(job.threads, _BUFFER_BYTES // (3 * fields.frame_bytes)))) as pool:
        return sum(pool.map(one, mine))


def _finish(origin: Origin, plan: _Plan, path: Path) -> None:
    if plan.expected is not None:
        if plan.selection is not None:
            manifest.repair(Store(path), plan.selection.layout)
    else:
        assert plan.selection is not None
        if origin.fingerprint() != plan.fingerprint:
            raise InputError("the sources changed during the conversion. Run it again once they are complete.")
        receipts = [dict(np.load(_receipt(plan.folder, shard))) for shard in range(plan.fields.shards)]
        provenance = {"sources": origin.names, "fingerprint": plan.fingerprint, "created": time.strftime("%F %T %z")}
        manifest.commit(plan.fields, plan.selection, receipts, provenance)
    atomic_io.remove(plan.folder / WORK)
    if plan.folder != path:
        target = path.resolve()
        old = target.with_name(f".{target.name}.old")
        atomic_io.remove(old)
        target.rename(old)
        plan.folder.rename(target)
        atomic_io.remove(old)
