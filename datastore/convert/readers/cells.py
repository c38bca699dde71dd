"""A table's numeric cells, kept as text until the whole table has shown which mark is the decimal one."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError

#: Digits, perhaps grouped in threes, with either decimal mark.
NUMBER = re.compile(r"[-+−]?(\d+(?:[.,]\d{3})*(?:,\d+|\.\d*)?|[.,]\d+)([eE][-+]?\d+)?")
#: How a missing value is written.
BLANKS = ("", "nan", "NaN", "NAN", "-nan", "NA", "N/A", "#N/A")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
#: Python's `float` takes nan, inf and 1_000 too, which these characters cannot spell.
_FOREIGN = re.compile(r"[^-+\d.eE\0]")
#: Stands for a missing cell while the others are checked. It overflows to infinity.
_GAP = "9e999999"


def _floats(text: str, mark: str) -> np.ndarray:
    """The numbers in cells that are joined by NUL. Raises ValueError if any cell is something else."""
    grouping = "," if mark == "." else "."
    if grouping in text:
        grouped = rf"(?<![\d.,])[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+(?!\d)"
        text = re.sub(grouped, lambda match: match[0].replace(grouping, ""), text)
    plain = text.replace(",", ".").replace("−", "-")
    if grouping in text or _FOREIGN.search(plain):
        raise ValueError(text)
    return np.array(plain.split("\0"), np.float64)


class Cells:
    """The cells of the columns `names`. With `gaps`, a blank one is NaN; otherwise it is an error."""

    def __init__(self, path: Path, names: list[str], gaps: bool) -> None:
        self._path, self._names, self._gaps = path, names, gaps
        self._blocks: list[tuple[np.ndarray, str]] = []

    def add(self, lines: list[int], cells: list[str]) -> None:
        """Some rows' line numbers, and their cells row by row."""
        text = "\0".join([_GAP if cell in BLANKS else cell for cell in cells] if self._gaps else cells)
        if text.count("\0") >= len(cells):
            raise InputError(f"{self._path} has NUL bytes near line {lines[0]}. Save it as CSV UTF-8.")
        self._blocks.append((np.array(lines), text))

    def _each(self, lines: np.ndarray, text: str) -> Iterator[tuple[int, str, str]]:
        width = len(self._names)
        return ((lines[i // width], self._names[i % width], cell) for i, cell in enumerate(text.split("\0")))

    def _with(self, mark: str) -> Iterator[tuple[int, str]]:
        blocks = (block for block in self._blocks if mark in block[1])
        return ((line, cell) for block in blocks for line, _, cell in self._each(*block) if mark in cell)

    def decimal_mark(self, delimiter: str) -> str:
        """The mark that the cells show to be the decimal one. If they leave a doubt, that is an error."""
        point, comma = (next(self._with(mark), None) for mark in ".,")
        if point and comma:
            both = next((cell for _, cell in self._with(",") if "." in cell and NUMBER.fullmatch(cell)), None)
            if both:  # in 1,093.4 and in 1.093,4 the last mark is the decimal one
                return max(".,", key=both.rindex)
            raise InputError(
                f"{self._path} mixes marks: {point[1]!r} on line {point[0]}, {comma[1]!r} on line {comma[0]}. "
                "Pass --decimal . or ,"
            )
        mark, first = (",", comma) if comma else (".", point)
        if first and (comma or delimiter == ";") and all(_THOUSANDS.fullmatch(cell) for _, cell in self._with(mark)):
            raise InputError(
                f"{self._path}, line {first[0]}: {first[1]!r} may be a fraction or thousands. Pass --decimal . or ,"
            )
        return mark

    def values(self, mark: str) -> np.ndarray:
        """The numbers as float64 (row, column), with `mark` as the decimal mark."""
        found = [np.empty(0)]
        for lines, text in self._blocks:
            try:
                found.append(_floats(text, mark))
            except ValueError:
                self._name_the_fault(lines, text, mark)
                raise
        values = np.concatenate(found).reshape(-1, len(self._names))
        return np.where(values == np.inf, np.nan, values) if self._gaps else values

    def _name_the_fault(self, lines: np.ndarray, text: str, mark: str) -> None:
        for line, name, cell in self._each(lines, text):
            try:
                _floats(cell, mark)
            except ValueError:
                raise InputError(f"{self._path}, line {line}: {cell!r} in column {name} is not a number") from None
