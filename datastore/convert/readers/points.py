"""Point sets: delimited text with numeric columns, as scripts and spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers.cells import NUMBER, Cells
from datastore.convert.readers.file import File
from datastore.convert.selection import Options
from datastore.convert.source import ArraySource, Layout, Source
from datastore.format.splits import Splits

_SAMPLE_LINES = 200
#: Few enough that the garbage collector does not go over the rows again and again.
_BLOCK_ROWS = 256
_MAX_BYTES = 1 << 29
_ENCODING = "utf-8-sig"

Row = tuple[int, list[str]]


def claims(file: File) -> bool:
    if file.suffix in (".csv", ".tsv"):
        return True
    rows_of_numbers = re.findall(rb"\d\"?[\t;,] ?\"?[-+.]?\d[^\n]*\n", file.head)
    return file.suffix not in (".json", ".py", ".html", ".md") and b"\0" not in file.head and len(rows_of_numbers) > 2


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return ((reader.line_num, cells) for row in reader if any(cells := list(map(str.strip, row))))


def _numeric(cells: list[str]) -> tuple[int, ...]:
    return tuple(index for index, cell in enumerate(cells) if NUMBER.fullmatch(cell))


def _delimiter(lines: list[str]) -> str:
    """The first that splits most lines into numbers. A comma comes late, since it may be a decimal mark."""
    sample = [line for line in lines if line.strip()]
    counts = {d: sum(len(cells) > 1 and bool(_numeric(cells)) for _, cells in _rows(sample, d)) for d in "\t;|, "}
    return next((d for d, count in counts.items() if count > 0.5 * max(counts.values())), ",")


def _header(path: Path, rows: list[Row]) -> tuple[list[str], int]:
    """From a table's first rows: the columns' names, and the index of the first row of data."""
    patterns = Counter(filter(None, (_numeric(cells) for _, cells in rows)))
    if not patterns:
        raise InputError(f"{path} has no column of numbers")
    columns = patterns.most_common(1)[0][0]
    first = next(index for index, (_, cells) in enumerate(rows) if _numeric(cells) == columns)
    width = len(rows[first][1])
    # The header is the last row of words above the data. Rows between the two are data, however broken.
    above = [i for i, (_, cells) in enumerate(rows[:first]) if not set(_numeric(cells)) & set(columns)]
    headers = [i for i in above if len(rows[i][1]) > columns[-1] and rows[i][1][columns[-1]]]
    if headers:
        header = max(headers, key=lambda i: (len({cell for cell in rows[i][1][:width] if cell}), i))
        return rows[header][1], header + 1
    start = above[-1] + 1 if above else 0
    if rows[start][1] == ["", *map(str, range(width - 1))] or rows[start][1] == list(map(str, range(width))):
        raise InputError(f"{path}, line {rows[start][0]}: is {rows[start][1]} a header or a point? Name the columns.")
    return [f"x{index}" for index in range(width)], start


def _fitted(path: Path, names: list[str], rows: Iterable[Row]) -> Iterator[Row]:
    """The rows at the header's width, without repeats of the header."""
    for line, cells in rows:
        if len(cells) != len(names):
            if any(cells[len(names) :]):
                raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(names)} column names")
            cells += [""] * (len(names) - len(cells))
        if cells != names:
            yield line, cells


def _chosen_set(path: Path, names: list[str], rows: Iterable[Row], wanted: str | None) -> Iterator[Row]:
    lowered = [name.lower() for name in names]
    if "dataset" not in lowered:
        if wanted:
            raise InputError(f"--dataset {wanted}: {path} has no column named dataset")
        yield from rows
        return
    column, known = lowered.index("dataset"), dict[str, None]()
    for line, cells in rows:
        if not cells[column]:
            raise InputError(f"{path}, line {line}: the dataset is blank")
        known[cells[column]] = None
        if cells[column] == wanted or not wanted:
            yield line, cells
    if (wanted or len(known) > 1) and wanted not in known:
        raise InputError(f"{path} holds the sets {', '.join(islice(known, 30))}. Choose one with --dataset.")


def _bare(path: Path, first: int, delimiter: str) -> np.ndarray | None:
    """The table from line `first`, if it is nothing but finite numbers. NumPy reads such a one ten times as fast."""
    try:
        with path.open(encoding=_ENCODING) as file:
            values = np.loadtxt(file, comments=None, delimiter=delimiter, skiprows=first - 1, ndmin=2)
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _read(path: Path, file: Iterator[str], options: Options) -> Source:
    top = list(islice(file, _SAMPLE_LINES))
    delimiter = _delimiter(top)
    rows = _rows(chain(top, file), delimiter)
    sample = list(islice(rows, _SAMPLE_LINES))
    names, start = _header(path, sample)
    rows = _chosen_set(path, names, _fitted(path, names, chain(sample[start:], rows)), options.dataset)
    sample = list(islice(rows, _SAMPLE_LINES))
    numeric = {index for _, cells in sample for index in _numeric(cells)}
    columns = [i for i in sorted(numeric) if names[i] and names[i].lower() != "dataset"]
    if options.channels and set(options.channels) <= set(names):
        columns = [names.index(name) for name in options.channels]
    channels = [names[index] for index in columns]
    if not channels or any(names.count(name) > 1 for name in channels):
        raise InputError(f"{path} needs numeric columns with distinct names; it has {names}")
    point_is_decimal = options.decimal == "." if options.decimal else delimiter != ";"
    may_be_bare = point_is_decimal and len(numeric) == len(names) and "dataset" not in map(str.lower, names)
    if may_be_bare and (bare := _bare(path, sample[0][0], delimiter)) is not None and bare.shape[1] == len(names):
        values = bare[:, columns]
    else:
        cells, rows = Cells(path, channels), chain(sample, rows)
        while block := list(islice(rows, _BLOCK_ROWS)):
            cells.add([line for line, _ in block], [row[index] for _, row in block for index in columns])
        values = cells.values(options.decimal or cells.decimal_mark(delimiter))
    # Tables are often sorted, so no stretch of rows would be a fair sample to hold out.
    splits: Splits = {"train": [range(len(values))], "val": [], "test": []}
    layout = Layout("table", "points", len(values), channels, (), splits=splits)
    if unused := [name or "(unnamed)" for i, name in enumerate(names) if i not in columns and name != "dataset"]:
        layout.notes.append(f"Left out the columns {', '.join(unused)}.")
    return ArraySource(layout, values)


def scan(files: list[Path], options: Options) -> Source:
    if len(files) > 1:
        raise InputError(f"found several tables ({files[0]}, {files[1]}). Name the one to convert.")
    (path,) = files
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, the limit for a point table")
    try:
        with path.open(encoding=_ENCODING) as file:
            return _read(path, file, options)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 table ({error}). Save it as CSV UTF-8.") from error
