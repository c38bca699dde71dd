"""The user's files as a source: found, unpacked, and recognised from their content.

A reader is a module with `claims(file) -> bool` and `scan(files, options) -> Source`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

from datastore.durable import value_digest
from datastore.errors import InputError
from datastore.readers import archive, cifar, cubes, images, jhtdb, points, realpde, snapshots
from datastore.readers.file import File
from datastore.selection import Options, Selection
from datastore.source import Source
from datastore.store import LOCK, WORK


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


class Files:
    """The origin of a conversion."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self.paths, self.options = list(paths), options
        self.names = [str(path.resolve()) for path in paths]
        self._listed: dict[str, tuple[int, int]] | None = None

    def _look(self, paths: Iterable[Path]) -> tuple[Reader | None, list[Path]]:
        """What `_claimed` says of the files that are there now. They are opened again only if one has changed."""
        if (listed := _listing(paths)) != self._listed:
            self._present = {Path(name): stat for name, stat in listed.items()}
            ((self._reader, self._files),) = self._claimed(self._present).items()
            self._listed = listed
        return self._reader, self._files

    def fingerprint(self) -> str:
        folder = cache(lambda parent: Path(parent).resolve().name)
        stats = [(folder(os.path.dirname(f)), f.name, *self._present[f]) for f in self._look(self.paths)[1]]
        return value_digest([sorted(stats), self.options.model_dump()])

    def packed(self) -> bool:
        return self._look(self.paths)[0] is None

    def _claimed(self, paths: Iterable[Path]) -> dict[Reader | None, list[Path]]:
        """The files of the one format that is present; or under None, the archives that may hold it."""
        files = [File(path) for path in paths]
        archives = [file.path for file in files if archive.claims(file)]
        for rank, tier in enumerate(_TIERS):
            claimed: dict[Reader | None, list[Path]] = {r: [f.path for f in files if r.claims(f)] for r in tier}
            claimed = {reader: found for reader, found in claimed.items() if found}
            if len(claimed) > 1:
                examples = " and ".join(str(found[0]) for found in claimed.values())
                raise InputError(f"the sources mix formats ({examples}). Convert each into its own store.")
            if claimed:
                return claimed
            if archives and rank == 1:
                return {None: archives}
        for file in files:
            file.explain()
        raise InputError(
            f"no data in {', '.join(map(str, self.paths))}. Known formats: FlowRefiner .npy cubes, JHTDB cutouts, "
            "RealPDE runs, CIFAR-10, VTV-FM .pt snapshots and CSV point tables, loose or in a .tar.gz."
        )

    def open(self, scratch: Path) -> Selection:
        reader, files = self._look(self.paths)
        if reader is None:
            reader, files = self._look(
                archive.unpack(f, scratch / str(index) / f.name) for index, f in enumerate(files)
            )
        if reader is None:
            raise InputError(f"{files[0].name} is an archive inside an archive; unpack the outer one first")
        source = reader.scan(files, self.options)
        if ignored := sorted(self._present.keys() - set(files)):
            names = ", ".join(file.name for file in ignored[:3]) + (", ..." if len(ignored) > 3 else "")
            source.layout.notes.append(f"Ignored {len(ignored)} other file(s): {names}")
        return Selection(source, self.options)
