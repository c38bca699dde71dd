"""The user's files as a source: found, unpacked, and recognised from their content.

A reader is a module with `claims(file) -> bool` and `scan(files, options) -> Source`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from datastore.common.atomic_io import value_digest
from datastore.common.errors import InputError
from datastore.convert.readers import archive, cifar, cubes, images, jhtdb, points, realpde, snapshots
from datastore.convert.readers.file import File
from datastore.convert.selection import Options, Selection
from datastore.convert.source import Source
from datastore.format.store import LOCK, WORK


class Reader(Protocol):
    def claims(self, file: File) -> bool: ...

    def scan(self, files: list[Path], options: Options) -> Source: ...


#: In order of precedence. Pictures and tables often lie beside other data as notes, so they count only if it is absent.
_TIERS: list[list[Reader]] = [[cubes, jhtdb, realpde, cifar], [snapshots], [images], [points]]


def _walk(path: Path) -> Iterator[str]:
    """The visible files at or under `path`, leaving out stores."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        yield str(path)
        return

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    seen = set()
    for folder, folders, files in os.walk(path, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or WORK in folders or {LOCK, "zarr.json"} & set(files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("."))


def _listing(paths: Iterable[Path]) -> dict[str, tuple[int, int]]:
    """The size and the time of change of each regular file."""
    names = (name for path in paths for name in _walk(path) if os.path.isfile(name))
    return {name: ((stat := os.stat(name)).st_size, stat.st_mtime_ns) for name in names}


def _claimed(paths: Iterable[Path], names: str) -> tuple[Reader | None, list[Path]]:
    """The one format that is present, and its files; or None, and the archives that may hold it."""
    files = [File(path) for path in paths]
    archives = [file.path for file in files if archive.claims(file)]
    for rank, tier in enumerate(_TIERS):
        claimed = [(reader, found) for reader in tier if (found := [f.path for f in files if reader.claims(f)])]
        if len(claimed) > 1:
            examples = " and ".join(str(found[0]) for _, found in claimed)
            raise InputError(f"the sources mix formats ({examples}). Convert each into its own store.")
        if claimed:
            return claimed[0]
        if archives and rank == 1:
            return None, archives
    for file in files:
        file.explain()
    raise InputError(
        f"no data in {names}. Known formats: FlowRefiner .npy cubes, JHTDB cutouts, "
        "RealPDE runs, CIFAR-10, VTV-FM .pt snapshots and CSV point tables, loose or in a .tar.gz."
    )


class _Survey(NamedTuple):
    listing: dict[str, tuple[int, int]]
    #: The same by path, which also merges two spellings of one. Paths are too slow to make at every look.
    present: dict[Path, tuple[int, int]]
    reader: Reader | None
    files: list[Path]


class Files:
    """The origin of a conversion."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self.paths, self.options = list(paths), options
        self.names = [str(path.resolve()) for path in paths]
        self._latest: _Survey | None = None

    def _survey(self, paths: Iterable[Path]) -> _Survey:
        """The files that are there now. They are opened again only if one has changed."""
        listing = _listing(paths)
        if self._latest is None or self._latest.listing != listing:
            present = {Path(name): stat for name, stat in listing.items()}
            self._latest = _Survey(listing, present, *_claimed(present, ", ".join(map(str, self.paths))))
        return self._latest

    def fingerprint(self) -> str:
        found, folder = self._survey(self.paths), cache(lambda parent: Path(parent).resolve().name)
        stats = [(folder(os.path.dirname(file)), file.name, *found.present[file]) for file in found.files]
        return value_digest([sorted(stats), self.options.identity()])

    def packed(self) -> bool:
        return self._survey(self.paths).reader is None

    def open(self, scratch: Path) -> Selection:
        found = self._survey(self.paths)
        if found.reader is None:
            folders = [archive.unpack(file, scratch / str(i) / file.name) for i, file in enumerate(found.files)]
            found = self._survey(folders)
        if found.reader is None:
            raise InputError(f"{found.files[0].name} is an archive inside an archive; unpack the outer one first")
        source = found.reader.scan(found.files, self.options)
        if ignored := sorted(found.present.keys() - set(found.files)):
            names = ", ".join(file.name for file in ignored[:3]) + (", ..." if len(ignored) > 3 else "")
            source.layout.notes.append(f"Ignored {len(ignored)} other file(s): {names}")
        return Selection(source, self.options)
