"""Cutouts from the Johns Hopkins Turbulence Databases: the old service, the web service and pyJHTDB, and giverny."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from datastore.common.errors import InputError
from datastore.convert import geometry
from datastore.convert.readers.file import File, hdf5, stored
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source

_NAME = re.compile(r"(?:(u|p)(?=\d{5})|(velocity|pressure)_)(\d+)", re.IGNORECASE)
_SLAB_BYTES = 1 << 20
_MISSING = np.float32(-999.9)
_KNOWN = "isotropic1024coarse"
_KNOWN_ID, _KNOWN_CELL, _KNOWN_VISCOSITY = 4, 2 * math.pi / 1024, 0.000185


def claims(file: File) -> bool:
    return any(map(_NAME.fullmatch, file.datasets))


class _Grid(NamedTuple):
    dataset: str
    shape: tuple[int, ...]
    origin: list[float]
    spacing: list[float] | None


def _attribute(file: h5py.File, name: str, default: Any) -> Any:
    value = np.asarray(file.attrs.get(name, default)).item(0)
    return value.decode() if isinstance(value, bytes) else value


def _grid(file: h5py.File, shape: tuple[int, ...]) -> _Grid:
    if "_start" in file:
        number = np.asarray(file["_dataset"]).item(0) if "_dataset" in file else None
        known = number == _KNOWN_ID and tuple(file["_size"][1:][::-1]) == shape
        origin = (file["_start"][1:][::-1] * _KNOWN_CELL).tolist()
        return _Grid(
            _KNOWN if number == _KNOWN_ID else f"number {number}", shape, origin, [_KNOWN_CELL] * 3 if known else None
        )
    dataset = _attribute(file, "dataset", "unnamed")
    origin, spacing = [], []
    for axis in "zyx":
        cell = _KNOWN_CELL if dataset == _KNOWN else math.nan
        start, step = (_attribute(file, f"{axis}_start", 1) - 1) * cell, _attribute(file, f"{axis}_step", 1) * cell
        if f"{axis}coor" in file:
            points = np.asarray(stored(file, f"{axis}coor"), np.float64).ravel()
            start = points[0]
            if len(points) > 1:
                mean = (points[-1] - points[0]) / (len(points) - 1)
                if mean <= 0 or not np.allclose(np.diff(points), mean, rtol=2e-3, atol=0):
                    raise InputError(f"{file.filename}: {axis}coor is unevenly spaced, and a store needs an even grid")
                step = step if math.isclose(step, mean, rel_tol=1e-4) else mean
        origin.append(start)
        spacing.append(step)
    given = [h for h in spacing if not math.isnan(h)]
    if any(math.isnan(h) and n > 1 for h, n in zip(spacing, shape, strict=True)) or not given:
        return _Grid(dataset, shape, origin, None)
    return _Grid(dataset, shape, origin, [given[0] if math.isnan(h) else h for h in spacing])


def _slabs(dataset: h5py.Dataset, region: Region) -> Iterator[tuple[slice, np.ndarray]]:
    """The region, from a few whole planes at a time: HDF5 is slow at strides in a row, and a cube may be huge."""
    planes = range(len(dataset))[region[0]]
    count = max(1, _SLAB_BYTES * len(dataset) // dataset.nbytes)
    for first in range(0, len(planes), count):
        some = planes[first : first + count]
        yield slice(first, first + count), dataset[some.start : some.stop : some.step][:, *region[1:]]


class Cutouts(Source):
    def __init__(self, files: list[Path], options: Options) -> None:
        self.entries: dict[tuple[float, str], tuple[Path, str]] = {}
        grids = [(path, self._add(path, options)) for path in files]
        grid = grids[0][1]
        for path, other in grids:
            cells = [(*g.origin, *(g.spacing or [math.nan] * 3)) for g in (grid, other)]
            if other[:2] != grid[:2] or not np.allclose(cells[0], cells[1], rtol=1e-4, atol=1e-5, equal_nan=True):
                raise InputError(f"{files[0]} and {path} cover different regions: {grid} and {other}")
        if grid.spacing is None and not options.spacing:
            raise InputError(f"{files[0]} does not give its grid spacing. Pass --spacing.")
        self.times = sorted({time for time, _ in self.entries})
        present = {variable for _, variable in self.entries}
        channels = ["u", "v", "w"] * ("velocity" in present) + ["p"] * ("pressure" in present)
        self.layout = layout = Layout("jhtdb", "cubes", len(self.times), channels, grid.shape, spacing=grid.spacing)
        layout.time, layout.parameters = np.array(self.times), {"dataset": grid.dataset}
        if grid.dataset == _KNOWN and grid.spacing:
            layout.parameters["viscosity"] = _KNOWN_VISCOSITY
            layout.periods = [
                round(2 * math.pi / h) if 1024 % round(h / _KNOWN_CELL) == 0 else None for h in grid.spacing
            ]
        elif not options.periodic:
            path, name = next(iter(self.entries.values()))
            with hdf5(path) as file:
                layout.periods, certain = geometry.measure_periods([file[name]], grid.shape)
            layout.notes.append(geometry.describe_periods("zyx", layout.periods, certain, grid.shape))

    def _add(self, path: Path, options: Options) -> _Grid:
        with hdf5(path) as file:
            matches = list(filter(None, map(_NAME.fullmatch, file)))
            grid = _grid(file, stored(file, matches[0][0]).shape[:3])
            if grid.dataset != _KNOWN and not options.dt:
                raise InputError(f"{path} is from the dataset {grid.dataset}. Pass --dt, the time per step number.")
            for match in matches:
                name, old, number = match[0], bool(match[1]), int(match[3])
                variable = "pressure" if name[0] in "pP" else "velocity"
                expected = (*grid.shape, 1 if variable == "pressure" else 3)
                if stored(file, name).shape != expected or len(expected) != 4:
                    raise InputError(
                        f"{path}: {name} has shape {file[name].shape}, not (z, y, x, {expected[-1]}) = {expected}"
                    )
                time = number * (options.dt or 0.0002) if old else (number - 1) * (options.dt or 0.002)
                first = self.entries.setdefault((round(time, 12), variable), (path, name))
                if first != (path, name):
                    with hdf5(first[0]) as other:
                        if not all(map(np.array_equal, other[first[1]], file[name])):
                            raise InputError(f"{first[0]} and {path} both hold {name}, with different values")
        return grid

    def _entry(self, frame: int, channel: int) -> tuple[Path, str]:
        variable = "pressure" if self.layout.channels[channel] == "p" else "velocity"
        if (self.times[frame], variable) not in self.entries:
            raise InputError(
                f"no file holds the {variable} at t = {self.times[frame]:g}. Add it, or narrow --channels or --frames."
            )
        return self.entries[self.times[frame], variable]

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:
        for frame in frames:
            for channel in channels:
                self._entry(frame, channel)

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        for frame, target in zip(frames, out, strict=True):
            entries = [self._entry(frame, channel) for channel in channels]
            components = [max(0, "uvw".find(self.layout.channels[channel])) for channel in channels]
            for path, name in set(entries):
                with hdf5(path) as file:
                    for planes, values in _slabs(file[name], region):
                        for index, entry in enumerate(entries):
                            if entry == (path, name):
                                target[index, planes] = values[..., components[index]]
            for channel, cube in zip(channels, target, strict=True):
                if (cube == _MISSING).any():
                    raise InputError(f"{self.where(frame, channel)} holds -999.9, JHTDB's mark for missing data")

    def where(self, frame: int, channel: int) -> str:
        return "{}: {}".format(*self._entry(frame, channel))


scan = Cutouts
