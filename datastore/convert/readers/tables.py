"""Delimited text, as scripts, instruments and spreadsheets save it: its delimiter, its header and its numbers."""

import codecs
import csv
import io
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers.cells import BLANKS, NUMBER, Cells
from datastore.convert.readers.file import File

#: The header is found in this many lines, and the delimiter in the last few of those.
_SAMPLE_LINES, _DELIMITER_LINES = 200, 30
#: Few enough that the garbage collector does not go over the rows again and again.
_BLOCK_ROWS = 256
_MAX_BYTES = 1 << 29
_PART_BYTES = 1 << 20
_MOST_THREADS = 8
#: A space stands for any run of spaces and tabs.
_DELIMITERS = "\t;|, "
_RULE = re.compile(r"[-=:+]*(---|===)[-=:+]*")
_UNIT = re.compile(r"|-|[\[(].*[\])]|([mcµuk]?m|px|pixels?)(/(s|frame))?|m?s|k?Pa|K|deg|rad|%")
_ROW_OF_NUMBERS = re.compile(rb"\d\"? *[\t;,|] *\"?[-+.]?\d|[\d.]\"? +\"?[-+.]?\d[-+.,\deE]*\"?(\s+\S+)?\s*$")


class Row(NamedTuple):
    line: int
    cells: list[str]
    #: Whether the line began with # or %, which `cells` leaves out.
    comment: bool = False


class Parsed(NamedTuple):
    #: float64 (row, column).
    values: np.ndarray
    #: The distinct cells of the columns of text.
    labels: set[str]


def looks_like_table(file: File) -> bool:
    """Whether a file is named as a table, or begins mostly with rows of numbers."""
    if file.suffix in (".csv", ".tsv"):
        return True
    if file.suffix in (".json", ".py", ".html", ".md", ".xml", ".svg", ".log") or b"\0" in file.head:
        return False
    lines = [line for line in file.head.splitlines() if line.strip() and not line.startswith((b"#", b"%"))]
    rows = sum(bool(_ROW_OF_NUMBERS.search(line)) for line in lines)
    return rows >= 2 and 3 * rows >= len(lines)


def numeric(cells: Sequence[str]) -> tuple[int, ...]:
    """The positions of the cells that are numbers."""
    return tuple(index for index, cell in enumerate(cells) if NUMBER.fullmatch(cell))


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip().rstrip(",;") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    for row in reader:
        cells = list(map(str.strip, row))
        if not any(cells) or (cells[0][:1] in "-=:" and _RULE.fullmatch("".join(cells))):
            continue
        # `#7,1.5,2` and `#ff0000,1.5,2` are data, and so is a cell that a spreadsheet could not compute.
        marked = cells[0][:1] in ("#", "%") and cells[0] not in BLANKS
        if marked and (not cells[0][1:2].strip() or not numeric(cells)):
            cells[0] = cells[0].lstrip("#% ")
            yield Row(reader.line_num, cells[1:] if delimiter == " " and not cells[0] else cells, comment=True)
        else:
            yield Row(reader.line_num, cells)


def _delimiter(lines: Sequence[str], decimal: str | None) -> str:
    """The one that leaves the most digits in cells that are numbers. A comma comes late: it may be a decimal mark."""

    def digits(delimiter: str) -> int:
        total = 0
        for _, cells, _ in _rows(lines, delimiter):
            numbers = [cells[index] for index in numeric(cells)]
            if len(numbers if delimiter == " " else cells) > 1:
                total += len(re.sub(r"\D", "", "".join(numbers)))
        return total

    commas_are_decimal = decimal == "," and not any('"' in line or ", " in line for line in lines)
    present = set("".join(lines)) - set("," if commas_are_decimal else "")
    present |= {" "} if "\t" in present else set()
    counts = {delimiter: digits(delimiter) for delimiter in _DELIMITERS if delimiter in present}
    most = max(counts.values(), default=0)
    return next(
        (delimiter for delimiter, count in counts.items() if count > 0.9 * most), ";" if decimal == "," else ","
    )


def _as_names(row: Row, width: int, delimiter: str) -> list[str]:
    """A row of words as the names of `width` columns, or nothing if it cannot be that."""
    names = row.cells
    if delimiter == " " or (row.comment and len(names) == 1):
        words = names if delimiter == " " and len(names) > 1 else names[0].split() if names else []
        names = []
        for word in words:
            if names and word.startswith(("[", "(")):  # `x [mm]` is one name
                names[-1] += f" {word}"
            else:
                names.append(word.rstrip(",;"))
        if len(names) > width:
            return []
    return [] if names and names[0].endswith(":") else names  # `Source: ...` describes the file


def _counts_rows(rows: Sequence[Row]) -> bool:
    """Whether the first column labels the rows, as 1, 2, 3 or with words."""
    first = [row.cells[0] for row in rows]
    return not numeric(first) or any(first == [str(start + i) for i in range(len(first))] for start in (0, 1))


class Table:
    """A table's layout, as its first lines show it. `errors` says what becomes of bytes that are not UTF-8."""

    def __init__(self, path: Path, decimal: str | None = None, errors: str = "strict") -> None:
        self.path, self._decimal, self._errors = path, decimal, errors
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, the limit for a table")
        with self._text() as file:
            top = list(islice(file, _SAMPLE_LINES))
            self.delimiter = _delimiter([line for line in top if line.strip()][-_DELIMITER_LINES:], decimal)
            rows = list(_rows(top, self.delimiter))
        #: The columns' names, or None without a header.
        self.names: list[str] | None = None
        start = self._find_header(rows)
        #: The first rows of data.
        self.sample = [row for row in rows[start:] if not row.comment]
        #: All the text above the data.
        self.preamble = "".join(top[: self.sample[0].line - 1])

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        try:
            with self.path.open(encoding="utf-8-sig", errors=self._errors, newline="") as file:
                yield file
        except (UnicodeDecodeError, csv.Error) as error:
            raise InputError(f"{self.path} is not a UTF-8 table ({error}). Save it as CSV UTF-8.") from error

    def _find_header(self, rows: list[Row]) -> int:
        """Sets the names and the width, and gives the index of the first row of data."""
        patterns = Counter(filter(None, (numeric(row.cells) for row in rows if not row.comment)))
        if not patterns:
            raise InputError(f"{self.path} has no column of numbers")
        columns = patterns.most_common(1)[0][0]
        data = [i for i, row in enumerate(rows) if numeric(row.cells) == columns and not row.comment]
        self.width = width = len(rows[data[0]].cells)
        # The header is the last row of words above the data. Rows between the two are data, however broken.
        above = [
            i for i, row in enumerate(rows[: data[0]]) if row.comment or not set(numeric(row.cells)) & set(columns)
        ]
        headers = {}
        for index in above:
            names = _as_names(rows[index], width, self.delimiter)
            if len(names) == width - 1 > 1 and _counts_rows([rows[i] for i in data]):
                names = ["", *names]  # R gives the column of row names no name
            if len(names) > columns[-1] and names[columns[-1]] and not set(numeric(names)) & set(columns):
                headers[index] = names
            elif self.delimiter == " " and len(rows[index].cells) > width:
                headers.clear()  # names with spaces in them cannot be told apart, and what came before is a title
        units = [i for i, names in headers.items() if i - 1 in headers and all(map(_UNIT.fullmatch, names))]
        if named := [index for index in headers if index not in units]:
            # A title that a spreadsheet has padded with delimiters has fewer distinct cells than the names do.
            header = max(named, key=lambda i: (len(set(headers[i][:width]) - {""}), i))
            self.names, self.width = headers[header], len(headers[header])
            return header + 2 if header + 1 in units else header + 1
        start = above[-1] + 1 if above else 0
        if rows[start].cells in (["", *map(str, range(width - 1))], list(map(str, range(width)))):
            raise InputError(
                f"{self.path}, line {rows[start].line}: is {rows[start].cells} a header or a point? Name the columns."
            )
        return start

    def ends_with_newline(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(-1, io.SEEK_END)
            return file.read() in b"\r\n"

    def name_columns(self, names: list[str]) -> None:
        """Sets the names, for a format that keeps them in a header of its own kind."""
        self.names, self.width = names, len(names)

    def rows(self, whole: bool = False) -> Iterator[Row]:
        """Every row of data at the table's width, without comments and repeats of the header.

        A short row is filled with blanks, or is an error if rows must be `whole`.
        """
        with self._text() as file:
            for row in _rows(file, self.delimiter):
                if row.line < self.sample[0].line or row.comment:
                    continue
                if any(row.cells[self.width :]) or (whole and len(row.cells) < self.width):
                    raise InputError(f"{self.path}, line {row.line}: {len(row.cells)} cells under {self.width} columns")
                row.cells.extend([""] * (self.width - len(row.cells)))
                if row.cells != self.names:
                    yield row

    def _cells(self, rows: Iterable[Row], columns: Sequence[int], gaps: bool) -> Cells:
        names = [self.names[index] if self.names else str(index + 1) for index in columns]
        cells, rows = Cells(self.path, names, gaps), iter(rows)
        while block := list(islice(rows, _BLOCK_ROWS)):
            cells.add([row.line for row in block], [row.cells[index] for row in block for index in columns])
        return cells

    def numbers(self, rows: Iterable[Row], columns: Sequence[int], gaps: bool = False) -> np.ndarray:
        """Some columns as float64 (row, column), cell by cell. Any fault is named with its line."""
        cells = self._cells(rows, columns, gaps)
        return cells.values(self._decimal or cells.decimal_mark(self.delimiter))

    def regular(self, columns: Sequence[int], gaps: bool = False) -> Parsed | None:
        """The whole table, many times faster, if `columns` hold only plain numbers (or, with `gaps`, blanks)."""
        sample = [row for row in self.sample if len(row.cells) > max(columns)]
        try:
            mark = self._decimal or self._cells(sample, columns, gaps).decimal_mark(self.delimiter)
        except InputError:  # later rows may settle it
            return None
        if mark == self.delimiter or (self.delimiter == ";" and not any(mark in "".join(row.cells) for row in sample)):
            return None
        parse, spans = partial(self._parse, columns=columns, mark=mark, gaps=gaps), self._spans()
        try:
            if len(spans) == 1:
                return parse(spans[0])
            with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
                parts = list(pool.map(parse, spans))
        except ValueError:
            return None
        return Parsed(np.concatenate([part.values for part in parts]), set().union(*(part.labels for part in parts)))

    def _spans(self) -> list[range]:
        """The bytes below the header, in whole lines, as parts that can be parsed at the same time."""
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = len(codecs.BOM_UTF8) if content[:3] == codecs.BOM_UTF8 else 0
            edges = [start + len(self.preamble.encode(errors=self._errors))]
            quoted = content.find(b'"', edges[0]) >= 0  # then a line break may lie within a cell
            while not quoted and (end := content.find(b"\n", edges[-1] + _PART_BYTES, len(content) - _PART_BYTES)) > 0:
                edges.append(end + 1)
            return [range(*pair) for pair in pairwise([*edges, len(content)])]

    def _parse(self, span: range, columns: Sequence[int], mark: str, gaps: bool) -> Parsed:
        """Raises ValueError at anything irregular."""
        import pandas as pd

        with self.path.open("rb", buffering=0) as file:
            file.seek(span.start)
            text = io.BytesIO(file.read(len(span)))
        frame = pd.read_csv(
            text,
            sep=r"\s+" if self.delimiter == " " else self.delimiter,
            header=None,
            skipinitialspace=self.delimiter not in "\t ",
            decimal=mark,
            dtype=dict.fromkeys(columns, np.float64),
            na_filter=gaps,
            na_values=BLANKS,
            keep_default_na=False,
            low_memory=False,
        )
        if frame.shape[1] != self.width:
            raise ValueError("the rows are not as wide as the header")
        values = np.array([frame[column].to_numpy() for column in columns]).T
        if not gaps and not np.isfinite(values).all():
            raise ValueError("a value is not finite")
        others = (frame[column] for column in range(self.width) if column not in columns)
        return Parsed(values, {str(cell).strip() for cells in others if cells.dtype.kind == "O" for cell in set(cells)})
