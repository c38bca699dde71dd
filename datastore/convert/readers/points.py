"""Point sets: a table with a row for each point."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import tables
from datastore.convert.readers.file import File
from datastore.convert.readers.tables import Row, Table
from datastore.convert.selection import Options
from datastore.convert.source import ArraySource, Layout, Source
from datastore.format.splits import Splits

_IDENTIFIER = re.compile(r"|#|id|idx|index|no\.?|nr\.?|row|rowid|unnamed: \d+|.*[ _.-]id|dataset", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|(sum|mean|average|avg|median|std|stdev|min|max|count):?", re.IGNORECASE)
#: `1.5 mm`, `(0.3)` or `$2.50`.
_DECORATED_NUMBER = re.compile(r"[^\w\s]?-?\d+[.,]\d+\D*")
#: In fewer rows than this, a column may count, or a row may add up, by chance.
_TELLING_ROWS = 5


def _chosen_set(path: Path, names: list[str], rows: Iterable[Row], wanted: str | None) -> Iterator[Row]:
    column, known = [name.lower() for name in names].index("dataset"), dict[str, None]()
    for row in rows:
        if not row.cells[column]:
            raise InputError(f"{path}, line {row.line}: the dataset is blank")
        known[row.cells[column]] = None
        if row.cells[column] == wanted or not wanted:
            yield row
    if (wanted or len(known) > 1) and wanted not in known:
        raise InputError(f"{path} holds the sets {', '.join(islice(known, 30))}. Choose one with --dataset.")


def _without_summaries(rows: Iterable[Row], notes: list[str]) -> Iterator[Row]:
    """Leaves out totals, and the rows such as `Mean` that end a table. Anywhere else, such a word is a label."""
    ending: list[tuple[str, Row]] = []
    dropped: list[tuple[str, Row]] = []
    for row in rows:
        label = next((cell for cell in row.cells if cell[:1].isalpha() and _SUMMARY.fullmatch(cell)), None)
        if label:
            (dropped if _TOTAL.fullmatch(label) else ending).append((label, row))
            continue
        yield from (held for _, held in ending)
        ending.clear()
        yield row
    if len(dict(ending)) < len(ending):
        yield from (held for _, held in ending)
    else:
        dropped += ending
    if dropped:
        places = ", ".join(f"{label} on line {row.line}" for label, row in dropped[:5])
        notes.append(f"Left out {len(dropped)} row(s) that sum up others: {places}.")


def _columns(table: Table, names: list[str], options: Options) -> list[int]:
    if options.channels and set(options.channels) <= set(names):
        columns = [names.index(name) for name in options.channels]
    else:
        numeric = {index for row in table.sample for index in tables.numeric(row.cells[: len(names)])}
        columns = [index for index in sorted(numeric) if not _IDENTIFIER.fullmatch(names[index])]
        line, cells, _ = table.sample[0]
        for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if index not in numeric and _DECORATED_NUMBER.fullmatch(cell):
                raise InputError(
                    f"{table.path}, line {line}: {cell!r} in column {name} is neither a number nor a label. "
                    "Make it a plain number, or leave it out with --channels."
                )
    if not columns or any(names.count(names[index]) > 1 for index in columns):
        raise InputError(f"{table.path} needs numeric columns with distinct names; it has {names}")
    return columns


def _values(table: Table, names: list[str], columns: list[int], wanted: str | None, notes: list[str]) -> np.ndarray:
    has_sets = "dataset" in map(str.lower, names)
    if wanted and not has_sets:
        raise InputError(f"--dataset {wanted}: {table.path} has no column named dataset")
    parsed = None if has_sets else table.regular(columns)
    if parsed and not any(map(_SUMMARY.fullmatch, parsed.labels)):
        return parsed.values
    rows = _without_summaries(table.rows(), notes)
    return table.numbers(_chosen_set(table.path, names, rows, wanted) if has_sets else rows, columns)


def _refuse_doubts(table: Table, channels: list[str], values: np.ndarray, options: Options) -> None:
    if len(values) < _TELLING_ROWS:
        return
    first = values[:, 0]
    counts = first[0] in (0, 1) and len(channels) > 2 and first[-1] - first[0] == len(first) - 1
    if counts and not table.names and not options.channels and (np.diff(first) == 1).all():
        raise InputError(
            f"{table.path}: is the first column, which counts the rows, an index or a coordinate? "
            f"Pass --channels {','.join(channels[1:])} to leave it out, or --channels {','.join(channels)} to keep it."
        )
    adds_up = all(column[-1] and math.isclose(column[:-1].sum(), column[-1], rel_tol=1e-4) for column in values.T)
    if adds_up and not options.frames:
        raise InputError(
            f"{table.path}: the last row is the sum of the others. Is it a total or a point? "
            "Pass --frames :-1 to leave it out, or --frames : to keep it."
        )


def scan(found: list[File], options: Options) -> Source:
    files = [file.path for file in found]
    if len(files) > 1:
        raise InputError(f"found several tables ({files[0]}, {files[1]}). Name the one to convert.")
    table = Table(files[0], options.decimal)
    names = options.names or table.names or [f"x{index}" for index in range(table.width)]
    if len(names) != table.width:
        raise InputError(f"--names {','.join(names)}: {table.path} has {table.width} columns")
    columns, notes = _columns(table, names, options), list[str]()
    values = _values(table, names, columns, options.dataset, notes)
    channels = [names[index] for index in columns]
    _refuse_doubts(table, channels, values, options)
    # Tables are often sorted, so no stretch of rows would be a fair sample to hold out.
    splits: Splits = {"train": [range(len(values))], "val": [], "test": []}
    if unused := [name or "(unnamed)" for i, name in enumerate(names) if i not in columns and name != "dataset"]:
        notes.append(f"Left out the columns {', '.join(unused)}. --channels chooses them.")
    return ArraySource(Layout("table", "points", len(values), channels, (), splits=splits, notes=notes), values)
