"""File operations that survive a kill or a full disk, and that stop once a lock is lost."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from datastore.common.errors import InputError
from datastore.common.locking import check_locks

PARTIAL = ".partial-"
_SCRATCH = re.compile(re.escape(PARTIAL) + r"[0-9a-f]{12}(\.[^.]*)?")


def scratch_beside(path: Path) -> Path:
    """A new name in `path`'s folder, with its suffix, that `is_scratch` recognises."""
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")


def is_scratch(name: str) -> bool:
    """Whether `scratch_beside` gave this name. A user's `.partial-x` is not such a name."""
    return _SCRATCH.fullmatch(name) is not None


def sync(path: Path) -> None:
    """Forces a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Deletes a file or a whole folder without asking whose it is. For anything but scratch, see `ownership`."""
    check_locks(path)
    _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch name for a file or folder, which takes `path`'s place only once it is whole and on disk."""
    check_locks(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        yield scratch
        for written in (*scratch.rglob("*"), scratch):
            sync(written)
        check_locks(path)
        scratch.replace(path)
        sync(path.parent)
    finally:
        _delete(scratch)


def remove_partial(folder: Path) -> None:
    """Clears what killed writers left behind. Call it only while holding the folder's lock."""
    for path in list(folder.rglob(PARTIAL + "*")):
        if is_scratch(path.name):
            remove(path)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON, whole or not at all."""
    write_text(path, json.dumps(value, allow_nan=False))


def read_json(path: Path) -> Any:
    """The value in a JSON file. A malformed file is an InputError."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read as JSON") from None


def file_digest(path: Path) -> str:
    """The XXH3 digest of a file's bytes, in 16 hexadecimal digits."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_digest(value: Any) -> str:
    """The XXH3 digest of anything that JSON can hold, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
