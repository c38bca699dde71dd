"""The folder into which a store is written: which files in it are ours, and how a new store takes its place.

A store is built in `.work/new/` inside that folder. Only when it is whole do its files move up, with the group's
zarr.json last, so an old store stays until then and no reader opens a mixture.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from datastore.common import atomic_io, ownership
from datastore.common.errors import InputError
from datastore.common.locking import check_locks
from datastore.format.shards import EMPTY
from datastore.format.store import WORK, Store

_PLAN = f"{WORK}/plan.json"
_PER_FRAME = ("time", "trajectory", "label", "frame_mean", "frame_variance", "frame_count", "frame_digest")
_ARRAYS = ("fields", "constants", "channel", "constant", "z", "y", "x", *_PER_FRAME)
_OURS_IN_WORK = ownership.matching(r"\.work/(plan\.json|shard-\d+\.npz|new/.+|sources/.+)")


def staging(folder: Path) -> Path:
    """Where the new store is built."""
    return folder / WORK / "new"


def scratch(folder: Path) -> Path:
    """Where an origin may unpack archives."""
    return folder / WORK / "sources"


def receipt(folder: Path, shard: int) -> Path:
    """The file that says that a staged shard is whole."""
    return folder / WORK / f"shard-{shard}.npz"


def is_finished(folder: Path) -> bool:
    """Whether `folder` holds a store that Eddyline wrote and finished."""
    attributes = _document(folder / "zarr.json").get("attributes")
    return isinstance(attributes, dict) and "eddyline_format" in attributes


def is_store(folder: Path) -> bool:
    """Whether `folder` holds a store that Eddyline wrote, finished or not."""
    return is_finished(folder) or read_plan(folder) is not None


def read_plan(folder: Path) -> dict[str, Any] | None:
    """What the unfinished work in `folder` was asked to write."""
    plan = _document(folder / _PLAN)
    return plan if {"sources", "fingerprint", "shard_bytes"} <= plan.keys() else None


def write_plan(folder: Path, plan: dict[str, Any]) -> None:
    """Begins new work. The plan is the proof that what follows is ours."""
    atomic_io.write_json(folder / _PLAN, plan)


def check(folder: Path, inputs: Iterable[Path], replacing: bool) -> None:
    """Refuses a folder in which writing a store, or `replacing` the one that is there, could harm a user's file."""
    ownership.protect_inputs(folder, inputs)
    planned = read_plan(folder) is not None
    if not is_store(folder):
        if (folder.is_symlink() or folder.exists()) and not folder.is_dir():
            raise InputError(f"{folder} exists and is not a store. Choose a new name.")
        if foreign := ownership.foreign_files(folder, lambda name: False):
            raise InputError(
                f"{folder} exists and is not a store: it holds {foreign[0].relative_to(folder)}. Choose a new name."
            )
        return
    ownership.refuse_foreign(folder / WORK, lambda name: planned and _OURS_IN_WORK(f"{WORK}/{name}"))
    if replacing or (folder / WORK).is_symlink():
        in_store = _store_files(Store(folder).arrays if is_finished(folder) else _ARRAYS)
        ownership.refuse_foreign(folder, lambda name: in_store(name) or _OURS_IN_WORK(name))


def clear_work(folder: Path) -> None:
    """Deletes our unfinished work. A finished store in the folder stays."""
    if read_plan(folder) is None:
        return
    if not is_finished(folder):  # version 1 wrote its shards in their final place, and `install` may have been killed
        ownership.remove_ours(folder, _store_files(_ARRAYS))
    ownership.remove_ours(folder, _OURS_IN_WORK, last=_PLAN)
    for emptied, _, _ in os.walk(folder / WORK, topdown=False):
        with suppress(OSError):  # it holds a user's file
            os.rmdir(emptied)


def install(folder: Path) -> None:
    """Puts the whole, staged store in the place of any old one. If this is killed, calling it again completes it."""
    new = Store(staging(folder))
    names = []
    for array in new.arrays.values():
        files = [array.file(shard).name for shard in range(array.shards) if array.digests[shard] != EMPTY]
        names += [f"{array.path.name}/{file}" for file in (*files, "zarr.json")]
    kept, in_store = set(names), _store_files(_ARRAYS)
    atomic_io.remove(folder / "zarr.json")
    atomic_io.sync(folder)
    ownership.remove_ours(folder, lambda name: in_store(name) and name not in kept)
    move_up(folder, [name for name in names if (new.path / name).exists()])
    move_up(folder, ["zarr.json"])


def move_up(folder: Path, names: list[str]) -> None:
    """Moves staged files to the same places in the store itself."""
    check_locks(folder / "zarr.json")
    parents = {(folder / name).parent for name in names}
    for parent in parents:
        parent.mkdir(exist_ok=True)
    for name in names:
        shutil.move(staging(folder) / name, folder / name)
    for parent in (*parents, folder):
        atomic_io.sync(parent)


def _store_files(arrays: Iterable[str]) -> ownership.Ours:
    return ownership.matching(r"zarr\.json", rf"({'|'.join(arrays)})/(zarr\.json|c(\.\d+)+)")


def _document(file: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if it is anything else."""
    try:
        document = atomic_io.read_json(file) if file.is_file() else None
    except (InputError, OSError):
        return {}
    return document if isinstance(document, dict) else {}
