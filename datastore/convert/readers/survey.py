"""The list of formats, and the search of a user's paths for the files of one of them."""

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datastore.common.errors import InputError
from datastore.convert import target
from datastore.convert.readers import (
    archive,
    arrays,
    cifar,
    containers,
    cubes,
    images,
    jhtdb,
    piv,
    points,
    realpde,
    snapshots,
    tables,
)
from datastore.convert.readers.file import ZARR_MARKS, File
from datastore.convert.selection import Options
from datastore.convert.source import Source
from datastore.format.store import WORK

#: Each file's size and time of change, by its path.
Listing = dict[str, tuple[int, int]]
#: Beside a table, fewer pictures than this are taken as its figures.
_FEWEST_PICTURES = 10


class Format(NamedTuple):
    """A kind of source, and the function that turns its files into a `Source`."""

    name: str
    scan: Callable[[list[File], Options], Source]


ARRAYS = Format("arrays", arrays.scan)
_PICTURES = Format("pictures", images.scan)
_PIV = Format("PIV vector text", piv.scan)
_POINTS = Format("point table", points.scan)
#: The formats that a file's name or contents show at once, each with the test for its files. A new one goes here.
#: They are tried before the general ones, unless --dims or --var asks for the general reader of arrays.
FORMATS: dict[Format, Callable[[File], bool]] = {
    Format("FlowRefiner cubes", cubes.scan): cubes.claims,
    Format("JHTDB cutouts", jhtdb.scan): jhtdb.claims,
    Format("RealPDE runs", realpde.scan): realpde.claims,
    Format("CIFAR-10", cifar.scan): cifar.claims,
}
_SNAPSHOTS = Format("VTV-FM snapshots", snapshots.scan)


def _zarr_stat(folder: str) -> tuple[int, int]:
    stats = [os.stat(os.path.join(inner, name)) for inner, _, names in os.walk(folder) for name in names]
    return sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)


def _walk(folder: str, seen: set[str], found: Listing) -> None:
    """Adds the visible files under a folder, leaving out our own stores. Anyone else's Zarr counts as one file."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as scanned:
            entries = {entry.name: entry for entry in scanned}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    if entries.keys() & {WORK, "zarr.json"} and target.is_store(Path(folder)):
        return
    if entries.keys() & ZARR_MARKS:
        found[folder] = _zarr_stat(folder)
        return
    folders = []
    for name in sorted(entries):
        entry = entries[name]
        if name.startswith(".") or name == "__MACOSX":
            continue
        if entry.is_file():
            stat = entry.stat()
            found[entry.path.removeprefix("./")] = (stat.st_size, stat.st_mtime_ns)
        elif entry.is_dir():
            folders.append(entry.path)
        elif entry.is_symlink() and File(entry.path).suffix in containers.SUFFIXES:
            raise InputError(f"{entry.path} links to {os.readlink(entry.path)}, which does not exist")
    for inner in folders:
        _walk(inner, seen, found)


def listing(paths: Iterable[Path]) -> Listing:
    """The regular files at or under the paths. One that is named twice counts once."""
    found: Listing = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            if target.is_store(path):
                raise InputError(
                    f"{path} is a store already. Convert its sources again, or use `eddyline data export`."
                )
            _walk(str(path), set(), found)
        elif path.is_file():
            found[str(path)] = (path.stat().st_size, path.stat().st_mtime_ns)
    return found


def _text_or_pictures(others: Sequence[File], pictures: list[File]) -> tuple[Format, list[File]] | None:
    text = [file for file in others if tables.looks_like_table(file)]
    if vectors := piv.claimed(text, others):
        return _PIV, vectors
    if text and len(pictures) < _FEWEST_PICTURES:
        return _POINTS, text
    return (_PICTURES, pictures) if pictures else None


def recognise(files: Sequence[File], options: Options) -> tuple[Format | None, list[File]]:
    """The one format that is present, and its files; or None, and any archives that may hold it.

    Pictures and tables often lie beside other data as notes, so they count only where that is absent.
    """
    others = [file for file in files if file.suffix not in images.SUFFIXES]
    archives = [file for file in others if archive.claims(file)]
    if options.dims or options.var:
        found = [file for file in others if containers.claims(file)]
        return (ARRAYS, found) if found else (None, archives)
    distinct = [(form, found) for form, claims in FORMATS.items() if (found := list(filter(claims, others)))]
    if len(distinct) > 1:
        examples = " and ".join(found[0].location for _, found in distinct)
        raise InputError(f"the sources mix formats ({examples}). Convert each into its own store.")
    if distinct:
        return distinct[0]
    if found := list(filter(snapshots.claims, others)):
        return _SNAPSHOTS, found
    if archives:
        return None, archives
    pictures = list(filter(images.claims, files))
    if found := images.in_split_folders(pictures):
        return _PICTURES, found
    if found := list(filter(containers.claims, others)):
        return ARRAYS, found
    return _text_or_pictures(others, pictures) or (None, [])


def no_data(paths: Sequence[Path], options: Options) -> InputError:
    """The error for sources in which `recognise` finds nothing."""
    names = shlex.join(map(str, paths))
    wanted = " that --dims or --var could describe" if options.dims or options.var else ""
    return InputError(
        f"no data in {names}{wanted}. `eddyline data inspect {names}` lists what is there and what converts."
    )
