"""Point sets: delimited text with numeric columns, as scripts and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np

from datastore.errors import InputError
from datastore.readers.file import File
from datastore.selection import Options
from datastore.source import ArraySource, Layout, Source

_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_SAMPLE_LINES = 200
_MAX_BYTES = 1 << 29

Row = tuple[int, list[str]]


def claims(file: File) -> bool:
    if file.suffix in (".csv", ".tsv"):
        return True
    rows_of_numbers = re.findall(rb"\d\"?[\t;,] ?\"?[-+.]?\d[^\n]*\n", file.head)
    return file.suffix not in (".json", ".py", ".html", ".md") and b"\0" not in file.head and len(rows_of_numbers) > 2


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _numeric(cells: list[str]) -> tuple[int, ...]:
    return tuple(index for index, cell in enumerate(cells) if _NUMBER.fullmatch(cell))


def _delimiter(lines: list[str]) -> str:
    """The first that splits most lines into numbers. A comma comes late, since it may be a decimal mark."""
    sample = [line for line in lines[:_SAMPLE_LINES] if line.strip()]
    counts = {d: sum(len(cells) > 1 and bool(_numeric(cells)) for _, cells in _rows(sample, d)) for d in "\t;|, "}
    return next((d for d, count in counts.items() if count > 0.5 * max(counts.values())), ",")


def _decimal_mark(path: Path, cells: list[tuple[int, str]], delimiter: str) -> str:
    marked = {mark: [(line, cell) for line, cell in cells if mark in cell] for mark in ".,"}
    if marked["."] and marked[","]:
        (a, first), (b, second) = marked["."][0], marked[","][0]
        raise InputError(f"{path} mixes marks: {first!r} on line {a}, {second!r} on line {b}. Pass --decimal . or ,")
    mark = "," if marked[","] else "."
    doubtful = mark == "," or delimiter == ";"
    if doubtful and marked[mark] and all(_THOUSANDS.fullmatch(cell) for _, cell in marked[mark]):
        line, cell = marked[mark][0]
        raise InputError(f"{path}, line {line}: {cell!r} may be a fraction or thousands. Pass --decimal . or ,")
    return mark


def _value(path: Path, line: int, name: str, cell: str, mark: str) -> float:
    grouping = "," if mark == "." else "."
    text = re.sub(rf"(?<=\d)[{grouping}](?=\d{{3}}(?!\d))", "", cell) if grouping in cell else cell
    try:
        if _NUMBER.fullmatch(cell) and grouping not in text:
            return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        pass
    raise InputError(f"{path}, line {line}: {cell!r} in column {name} is not a number")


def _table(path: Path) -> tuple[list[str], list[Row], str]:
    """(column names, rows of data, delimiter)."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, the limit for a point table")
    try:
        lines = list(io.StringIO(path.read_text("utf-8-sig")))
        delimiter = _delimiter(lines)
        rows = _rows(lines, delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 table ({error}). Save it as CSV UTF-8.") from error
    patterns = Counter(filter(None, (_numeric(cells) for _, cells in rows[:_SAMPLE_LINES])))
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
        return rows[header][1], rows[header + 1 :], delimiter
    start = above[-1] + 1 if above else 0
    if rows[start][1] == ["", *map(str, range(width - 1))] or rows[start][1] == list(map(str, range(width))):
        raise InputError(f"{path}, line {rows[start][0]}: is {rows[start][1]} a header or a point? Name the columns.")
    return [f"x{index}" for index in range(width)], rows[start:], delimiter


def _chosen_set(path: Path, names: list[str], rows: list[Row], wanted: str | None) -> list[Row]:
    lowered = [name.lower() for name in names]
    if "dataset" not in lowered:
        if wanted:
            raise InputError(f"--dataset {wanted}: {path} has no column named dataset")
        return rows
    column = lowered.index("dataset")
    known = list(dict.fromkeys(cells[column] for _, cells in rows))
    if "" in known:
        raise InputError(f"{path}, line {next(n for n, cells in rows if not cells[column])}: the dataset is blank")
    if (wanted or len(known) > 1) and wanted not in known:
        raise InputError(f"{path} holds the sets {', '.join(known[:30])}. Choose one with --dataset.")
    return [row for row in rows if row[1][column] == (wanted or known[0])]


def scan(files: list[Path], options: Options) -> Source:
    if len(files) > 1:
        raise InputError(f"found several tables ({files[0]}, {files[1]}). Name the one to convert.")
    (path,) = files
    names, rows, delimiter = _table(path)
    rows = [(line, cells + [""] * (len(names) - len(cells))) for line, cells in rows if cells != names]
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(names)} column names")
    rows = _chosen_set(path, names, rows, options.dataset)
    numeric = {index for _, cells in rows[:_SAMPLE_LINES] for index in _numeric(cells)}
    columns = [i for i in sorted(numeric) if names[i] and names[i].lower() != "dataset"]
    if options.channels and set(options.channels) <= set(names):
        columns = [names.index(name) for name in options.channels]
    channels = [names[index] for index in columns]
    if not channels or any(names.count(name) > 1 for name in channels):
        raise InputError(f"{path} needs numeric columns with distinct names; it has {names}")
    mark = options.decimal or _decimal_mark(path, [(n, cells[i]) for n, cells in rows for i in columns], delimiter)
    values = np.array([[_value(path, line, names[i], cells[i], mark) for i in columns] for line, cells in rows])
    # Tables are often sorted, so no stretch of rows would be a fair sample to hold out.
    layout = Layout(
        "table", "points", len(rows), channels, (), splits={"train": [range(len(rows))], "val": [], "test": []}
    )
    if unused := [
        name or "(unnamed)" for index, name in enumerate(names) if index not in columns and name != "dataset"
    ]:
        layout.notes.append(f"Left out the columns {', '.join(unused)}.")
    return ArraySource(layout, values)
