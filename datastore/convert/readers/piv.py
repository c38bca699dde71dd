"""PIV vector fields as text, one file a frame and one row a vector: OpenPIV, DaVis, Insight, PIVlab and the like."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import naming
from datastore.convert.readers.containers import Loaded
from datastore.convert.readers.contents import Contents, Field, Grid
from datastore.convert.readers.fields import SAME_POSITION, Fields
from datastore.convert.readers.file import File
from datastore.convert.readers.tables import Table
from datastore.convert.readers.variable import Recent, Variable
from datastore.convert.selection import Options
from datastore.convert.source import Source
from datastore.format.metadata import Channel

#: Headers are in whatever code page the laboratory's computer has, and only their ASCII matters.
_OTHER_BYTES = "surrogateescape"
_WRITTEN_BY_PIV = re.compile(
    rb'#DaVis|PIVlab|^(?=.*VARIABLES *=)(?=.*"X\b).*"(?:U|Vx)\b|\bflags\W+mask\b', re.IGNORECASE | re.MULTILINE
)
_HEADING = re.compile(r"(?P<name>vector[ _]type|[^\s\[(]*)\s*[\[(]?(?P<unit>[^\])]*)[\])]?", re.IGNORECASE)
_TECPLOT_NAMES = re.compile(r"VARIABLES *=(.*?)(?:DATASETAUXDATA|ZONE|$)", re.DOTALL)
_PIVLAB_FRAME = re.compile(rb"^FRAME: (\d+)", re.MULTILINE)
_ALIASES = {"vx": "u", "vy": "v", "vz": "w", "ux": "u", "uy": "v", "uz": "w", "vector_type": "vector type"}
#: The columns that judge vectors, and which of their values reject one. A replaced vector was not measured.
_REJECTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **dict.fromkeys(
        ("flag", "flags", "mask", "masked", "invalid", "outlier", "rejected"), lambda flag: np.abs(flag) > 0
    ),
    **dict.fromkeys(("chc", "valid", "isvalid"), lambda flag: flag <= 0),
    "vector type": lambda flag: (flag == 0) | (flag == 2),
}


def _headings(table: Table) -> list[tuple[str, str | None]] | None:
    """Each column's name in lower case, and its unit. None if the file does not name them."""
    if listed := _TECPLOT_NAMES.search(table.preamble):
        texts = re.findall(r'[A-Za-z][^",;]*', listed[1])
    elif davis := re.search(r"#DaVis.*", table.preamble):
        units = re.findall(r'"([^"]*)"', davis[0])[1::2] or [""]
        texts = [f"x {units[0]}", f"y {units[0]}", *(f"{name} {units[-1]}" for name in "uvw")]
        width = len(list(filter(None, table.sample[0].cells)))
        if width == 6:
            texts.insert(2, "z")
        texts = texts[: max(4, width)]
    elif table.names:
        texts = table.names
    else:
        return None
    matches = [match for text in texts if (match := _HEADING.match(text.strip("# ")))]
    return [(_ALIASES.get(match["name"].lower(), match["name"].lower()), match["unit"] or None) for match in matches]


def _begins_a_grid(table: Table) -> bool:
    """Whether the first rows are vectors along one line of a grid."""
    names = [name for name, _ in _headings(table) or []] or list("xyuv")
    rows = [row.cells for row in table.sample[:3]]
    if not set("xyuv") <= set(names) or len(rows) < 3 or min(map(len, rows)) < max(4, *map(names.index, "xy")):
        return False
    return sorted(len({row[names.index(axis)] for row in rows}) for axis in "xy") == [1, 3]


def _holds_vectors(file: File) -> bool:
    if _WRITTEN_BY_PIV.search(file.head):
        return True
    try:
        return _begins_a_grid(Table(file.path, errors=_OTHER_BYTES))
    except InputError:
        return False


def claimed(text: Sequence[File], others: Sequence[File]) -> list[File]:
    """The vector fields among the tables `text`, with any of `others` that are named as their frames are.

    A lone CSV file is a point set, unless PIV software wrote it. A damaged frame is claimed, so that it is reported.
    """
    if len(text) == 1 and text[0].suffix in (".csv", ".tsv") and not _WRITTEN_BY_PIV.search(text[0].head):
        return []
    series: set[str] = set()
    for file in text:
        if (pattern := naming.pattern(file.name)) not in series and _holds_vectors(file):
            series.add(pattern)
    return [file for file in others if naming.pattern(file.name) in series] if series else []


@dataclass
class _Vectors:
    """The rows of one file."""

    x: np.ndarray
    y: np.ndarray
    #: (component, row), with NaN for a rejected vector.
    velocity: np.ndarray
    units: dict[str, str | None]
    #: What marked the rejected vectors.
    marks: str


def _unnamed_columns(path: Path, values: np.ndarray) -> list[str]:
    """OpenPIV's order: x, y, u, v, then any of a signal-to-noise ratio and flags of 0 or 1."""
    extra = ["flag" if np.isin(column, (0, 1)).all() else "" for column in values.T[4:]]
    if values.shape[1] < 4 or (len(extra) > 1 and not extra[-1]):
        raise InputError(f"{path} has {values.shape[1]} columns without names. Add a header such as x y u v.")
    return [*"xyuv", *extra]


def _read(path: Path, decimal: str | None) -> _Vectors:
    table = Table(path, decimal, _OTHER_BYTES)
    headings = _headings(table)
    if "VARIABLES" in table.preamble or "#DaVis" in table.preamble:
        table.name_columns([name for name, _ in headings or []])
    names = [name for name, _ in headings or []]
    if headings and not set("xyuv") <= set(names):
        raise InputError(f"{path} has the columns {', '.join(names)}, and a vector field needs x, y, u and v")
    columns = [i for i, name in enumerate(names) if name in {*"xyuvw", *_REJECTS}] or list(range(table.width))
    parsed = table.regular(columns, gaps=True)
    # A last row that was cut short looks like a rejected vector, unless its cells are counted.
    if parsed and table.ends_with_newline():
        values = parsed.values
    else:
        values = table.numbers(table.rows(whole=True), columns, gaps=True)
    names = [names[index] for index in columns] if headings else _unnamed_columns(path, values)

    x, y = (values[:, names.index(axis)] for axis in "xy")
    if not np.isfinite(x + y).all():
        raise InputError(f"{path}: vector {np.argmin(np.isfinite(x + y)) + 1} has no position")
    velocity = np.stack([values[:, names.index(name)] for name in "uvw" if name in names])
    flags = [_REJECTS[name](column) for name, column in zip(names, values.T, strict=True) if name in _REJECTS]
    rejected = np.any(flags, axis=0) if flags else (velocity == 0).all(0)
    velocity[:, rejected | np.isnan(velocity).any(0)] = np.nan
    return _Vectors(x, y, velocity, dict(headings or []), "flagged" if flags else "exactly zero")


@dataclass(frozen=True)
class _OnGrid:
    """Reads a file into (component, y, x), on the grid of the first file."""

    first: Path
    y: np.ndarray
    x: np.ndarray
    components: int
    units: dict[str, str | None]
    options: Options

    def _indices(self, path: Path, axis: str, positions: np.ndarray) -> np.ndarray:
        points = getattr(self, axis)
        nearest = np.searchsorted((points[1:] + points[:-1]) / 2, positions)
        off = np.abs(points[nearest] - positions) > SAME_POSITION * np.ptp(points) / len(points)
        if off.any():
            raise InputError(
                f"{self.first} and {path} are on different grids: only the second has {axis} = {positions[off][0]:g}. "
                "Convert each into its own store."
            )
        return nearest

    def __call__(self, path: Path, name: str) -> np.ndarray:
        vectors = _read(path, self.options.decimal)
        if len(vectors.velocity) != self.components or any(vectors.units.get(c) != self.units.get(c) for c in "xu"):
            raise InputError(f"{self.first} and {path} differ in their velocity's components or units")
        cells = self._indices(path, "y", vectors.y) * len(self.x) + self._indices(path, "x", vectors.x)
        counts = np.bincount(cells, minlength=len(self.y) * len(self.x))
        for row, column in np.argwhere(counts.reshape(len(self.y), -1) > 1):
            raise InputError(f"{path} has several vectors at x = {self.x[column]:g}, y = {self.y[row]:g}")
        if not counts.all() and self.options.missing != "mask":
            raise InputError(
                f"{path} has {len(cells)} vectors, and its grid has {len(counts)} points. If it is not truncated, "
                "but leaves rejected vectors out, pass --missing mask."
            )
        out = np.full((self.components, len(counts)), np.nan)
        out[:, cells] = vectors.velocity
        return out.reshape(self.components, len(self.y), len(self.x))


def _check_order(path: Path, axis: str, positions: np.ndarray) -> None:
    """Positions that are both uneven and out of order have been misread, as 1.208 is when it stands for 1208."""
    points, first_rows = np.unique(positions, return_index=True)
    steps, order = np.diff(points), np.diff(first_rows)
    if steps.max() > 10 * steps.min() and not ((order > 0).all() or (order < 0).all()):
        shown = ", ".join(f"{point:g}" for point in points[np.argsort(first_rows)][:6])
        raise InputError(f"{path}: {axis} runs {shown}, which is no grid. Save it without marks between thousands.")


def scan(frames: list[File], options: Options) -> Source:
    files = [file.path for file in frames]
    first = min(files, key=lambda path: naming.natural(str(path)))
    vectors = _read(first, options.decimal)
    y, x = np.unique(vectors.y), np.unique(vectors.x)
    if min(len(y), len(x)) < 2 or len(y) * len(x) > 4 * len(vectors.x):
        raise InputError(f"{first}: its {len(vectors.x)} vectors do not lie on a grid of x and y")
    for axis, positions in (("x", vectors.x), ("y", vectors.y)):
        _check_order(first, axis, positions)
    if np.isnan(vectors.velocity).all() and np.isnan(_read(files[-1], options.decimal).velocity).all():
        raise InputError(f"{first}: every vector is NaN or {vectors.marks}, which marks it as rejected")
    load = _OnGrid(first, y, x, len(vectors.velocity), vectors.units, options)
    grid = Grid({"y": len(y), "x": len(x)}, {"y": y, "x": x}, unit=vectors.units.get("x"))
    grid.periodic = {"y": False, "x": False}
    channels = [Channel(name=name, unit=vectors.units.get(name)) for name in "uvw"[: load.components]]
    for path in {naming.pattern(path.name): path for path in files}.values():  # unlike names are often unlike grids
        load(path, "velocity")
    recent, shape, found = Recent(), (load.components, *grid.space), []
    for path in files:
        values = Loaded(path, "velocity", load, recent)
        variable = Variable(path, "velocity", shape, np.dtype(np.float64), values, attrs={"_FillValue": np.nan})
        contents = Contents(path, "piv-text", [Field(variable, "cyx", channels)], grid)
        if frame := _PIVLAB_FRAME.search(File(path).head):  # its files may be numbered in another order
            contents.time, contents.time_unit = np.array([float(frame[1])]), None if options.dt else "frame"
        found.append(contents)
    found[0].notes.append(f"Vectors that are NaN or {vectors.marks} count as missing.")
    return Fields(found, options)
