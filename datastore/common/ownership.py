"""The one rule for every command that writes.

Eddyline deletes or replaces only files that it can prove it wrote, and never an input of the same command.
`--overwrite` does not change that. In a folder of ours, such as a store or a run, the proof is that folder's own record
and the names that it accounts for. For a loose file, it is a receipt with the digest of what was written.
"""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from datastore.common import atomic_io
from datastore.common.errors import InputError
from datastore.common.locking import is_lease

#: Says whether we wrote a file, given its path within a folder, such as "checkpoints/step-3/model.safetensors".
Ours = Callable[[str], bool]

#: The hidden folder, beside loose files, that holds an empty receipt for each.
RECEIPTS = ".eddyline-receipts"
_NAMED_IN_A_MESSAGE = 3
_VERSION_1_LOCK = re.compile(rb"process \d+ on \S+")
_VERSION_1_PAGE = re.compile(
    r'\s*<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta [^\n]*\n<title>[^\n]* · Eddyline</title>\n'
)


def matching(*patterns: str) -> Ours:
    r"""The paths that match any regular expression in full: `matching(r"run\.json", r"checkpoints/step-\d+/\w+")`."""
    expression = re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
    return lambda name: expression.fullmatch(name) is not None


def protect_inputs(output: Path, inputs: Iterable[Path], ours: Ours | None = None) -> None:
    """Refuses an output that is an input, or holds one, under any spelling or link.

    With `ours`, the output may be a folder that holds inputs, provided that no file of theirs is among ours.
    """
    if not output.exists():
        return
    for path in inputs:
        if not path.exists():
            continue
        if path.samefile(output):
            raise InputError(f"{output} is also an input of this command, so it is kept. Choose another name.")
        real = path.resolve()
        holder = next((folder for folder in real.parents if folder.samefile(output)), None)
        if holder is None:
            continue
        files = _files(real) if real.is_dir() else [real]
        if ours is None or any(ours(file.relative_to(holder).as_posix()) for file in files):
            raise InputError(f"{output} holds {path}, an input of this command, so it is kept. Choose another name.")


def foreign_files(folder: Path, ours: Ours) -> list[Path]:
    """The files under `folder` that we cannot prove we wrote. A link is always foreign, and is never followed.

    Our locks, scratch files and unedited loose files need not be in `ours`.
    """
    return [file for file in _files(folder) if not (_written_by_us(file, folder, ours) or _is_bookkeeping(file))]


def refuse_foreign(folder: Path, ours: Ours, advice: str = "Move them away, or choose another name.") -> None:
    """Refuses a path that is not a folder, or holds foreign files. One that does not exist is fine."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} exists and is not a folder. Choose another name.")
    if foreign := foreign_files(folder, ours):
        names = [str(file.relative_to(folder)) for file in foreign[:_NAMED_IN_A_MESSAGE]]
        if len(foreign) > len(names):
            names.append(f"and {len(foreign) - len(names)} more")
        raise InputError(f"{folder} holds files that Eddyline did not write ({', '.join(names)}). {advice}")


def remove_ours(folder: Path, ours: Ours, last: str | None = None) -> None:
    """Deletes what `ours` names under `folder`, our scratch files, and the subfolders that this empties.

    `last` names the record that proves the rest ours. It goes last, so that a killed removal can be repeated.
    Locks and loose files stay, unless `ours` names them.
    """
    named = {file.relative_to(folder).as_posix(): file for file in _files(folder) if not file.is_symlink()}
    for name in sorted(named, key=lambda name: name == last):
        if not is_lease(name) and (ours(name) or _is_scratch(name)):
            atomic_io.remove(named[name])
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # it still holds something
                    (folder / parent).rmdir()


def is_ours(path: Path) -> bool:
    """Whether `path` is a loose file just as `writing` left it, or a report or summary of version 1."""
    if path.is_symlink() or not path.is_file():
        return False
    if receipts := _receipts(path):
        return _receipt(path, path) in receipts
    return _from_version_1(path)


def check_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses to write a loose file over an input, or over anything but an unedited file of ours."""
    protect_inputs(path, inputs)
    if os.path.lexists(path) and not is_ours(path):
        problem = "has been changed since Eddyline wrote it" if _receipts(path) else "was not written by Eddyline"
        raise InputError(f"{path} exists and {problem}, so it is kept. Move it away, or choose another name.")


def free_name(path: Path) -> Path:
    """For an output that the user did not name: the first of a.png, a-2.png, ... that is absent or ours."""
    names = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name) or is_ours(name))


@contextmanager
def writing(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a scratch name, with `path`'s suffix, for a loose file that later commands can prove ours.

    For example, `with writing(out) as scratch: figure.savefig(scratch)`.
    """
    check_file(path, inputs)
    with atomic_io.replacing(path) as scratch:
        yield scratch
        check_file(path)
        receipt = _receipt(path, scratch)
        receipt.parent.mkdir(exist_ok=True)
        if path.exists():  # the old file stays provable if we are killed before the new one takes its place
            _receipt(path, path).touch()
        receipt.touch()
    for old in _receipts(path):
        if old != receipt:
            old.unlink(missing_ok=True)


def write_text(path: Path, text: str, inputs: Iterable[Path] = ()) -> None:
    """Writes a loose file of UTF-8 text, by the rule of `writing`."""
    with writing(path, inputs) as scratch:
        scratch.write_bytes(text.encode())


def remove_file(path: Path) -> None:
    """Deletes a loose file if it is ours, with its receipt. Any other stays."""
    if is_ours(path):
        atomic_io.remove(path)
        for receipt in _receipts(path):
            receipt.unlink(missing_ok=True)
        with suppress(OSError):  # it still holds other receipts
            (path.parent / RECEIPTS).rmdir()


def _files(folder: Path) -> Iterator[Path]:
    """Everything under `folder` but real folders."""
    if folder.is_dir():
        for entry in sorted(folder.iterdir()):
            yield from _files(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _is_scratch(name: str) -> bool:
    return any(map(atomic_io.is_scratch, name.split("/")))


def _written_by_us(file: Path, folder: Path, ours: Ours) -> bool:
    name = file.relative_to(folder).as_posix()
    return not file.is_symlink() and (ours(name) or _is_scratch(name) or is_ours(file))


def _is_bookkeeping(file: Path) -> bool:
    if is_lease(file.name) or file.parent.name == RECEIPTS:
        return True
    return file.name == ".lock" and file.is_file() and _VERSION_1_LOCK.fullmatch(_head(file)) is not None


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4096)


def _receipt(path: Path, content: Path) -> Path:
    return path.parent / RECEIPTS / f"{atomic_io.value_digest(path.name)}-{atomic_io.file_digest(content)}"


def _receipts(path: Path) -> list[Path]:
    return list((path.parent / RECEIPTS).glob(f"{atomic_io.value_digest(path.name)}-*"))


def _is_version_1_page(path: Path) -> bool:
    begins = _VERSION_1_PAGE.match(_head(path).decode(errors="replace")) is not None
    return begins and path.read_bytes().rstrip().endswith(b"</html>")


def _from_version_1(path: Path) -> bool:
    """Version 1 left no receipts, so its pages and summaries are known by their form."""
    try:
        if path.suffix == ".html":
            return _is_version_1_page(path)
        if path.name == "summary.json":
            summary = json.loads(path.read_bytes())
            rows_fit = all({"labels", "n", "values", "spread"} <= row.keys() for row in summary["rows"])
            return rows_fit and summary.keys() == {"complete", "missing", "rows"}
        if path.name == "summary.csv":
            with path.open(encoding="utf-8", newline="") as file:
                header = next(csv.reader(file))
            return header[header.index("complete") - 1] == "n" and _is_version_1_page(path.with_suffix(".html"))
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError, OSError, csv.Error):
        pass
    return False
