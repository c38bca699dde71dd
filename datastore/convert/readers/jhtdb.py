"""Cutouts from the Johns Hopkins Turbulence Databases: the old service, the web service and pyJHTDB, and giverny."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datastore.common.errors import InputError
from datastore.convert import geometry
from datastore.convert.readers import hdf5, quantities
from datastore.convert.readers.contents import Field
from datastore.convert.readers.file import File
from datastore.convert.readers.variable import Container, Recent, Variable, plain
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source
from datastore.format.metadata import Axis, Channel

#: The channels of each quantity, in the store's order.
_CHANNELS = {
    "velocity": ["u", "v", "w"],
    "pressure": ["p"],
    "magnetic": ["bx", "by", "bz"],
    "vectorpotential": ["ax", "ay", "az"],
    "temperature": ["T"],
    "density": ["rho"],
}
_OLD_LETTERS = {"u": "velocity", "p": "pressure", "b": "magnetic", "a": "vectorpotential"}
_NAME = re.compile(rf"(?:([upba])(?=\d{{5}})|({'|'.join(_CHANNELS)})(?:_?field)?_)(\d+)", re.IGNORECASE)
_MISSING = np.float32(-999.9)


class _Published(NamedTuple):
    """What JHTDB says of a dataset, and its files do not."""

    #: The time between stored frames.
    step: float
    viscosity: float
    #: The points a side of a periodic box of 2π; None for any other domain.
    side: int | None


_PUBLISHED = {
    "isotropic1024coarse": _Published(0.002, 0.000185, 1024),
    "mhd1024": _Published(0.0025, 0.00011, 1024),
    "channel": _Published(0.0065, 0.00005, None),
}
#: The old service knew a dataset by a number, and counted the solver's steps, ten to a stored frame.
_OLD_DATASETS = {4: "isotropic1024coarse"}
_OLD_STEPS_A_FRAME = 10


def claims(file: File) -> bool:
    return any(map(_NAME.fullmatch, file.datasets))


class _Cutout(NamedTuple):
    """The part of a dataset that one file covers. Each list is in the order z, y, x."""

    dataset: str
    shape: tuple[int, ...]
    #: The first point's index, from 0, and the indices from one point to the next; None where the file does not say.
    starts: list[int | None]
    steps: list[int | None]
    coordinates: list[np.ndarray | None]

    def differs(self, other: "_Cutout") -> str | None:
        """How the two differ, if they do."""
        if self[:2] != other[:2]:
            return f"{self.shape} of {self.dataset}, and {other.shape} of {other.dataset}"
        for axis, name in enumerate("zyx"):
            for ours, theirs in ((self.starts[axis], other.starts[axis]), (self.steps[axis], other.steps[axis])):
                if ours is not None and theirs is not None and ours != theirs:
                    return f"they start or step differently along {name}"
            here, there = self.coordinates[axis], other.coordinates[axis]
            if here is not None and there is not None and not np.allclose(here, there, rtol=1e-6, atol=1e-6):
                return f"their {name} coordinates differ"
        return None


def _cutout(file: Container, shape: tuple[int, ...]) -> _Cutout:
    if "_start" in file.variables:  # (t, x, y, z)
        number = plain(file.require("_dataset").read()) if "_dataset" in file.variables else None
        starts, size = (file.require(name).read()[:0:-1].tolist() for name in ("_start", "_size"))
        step = 1 if tuple(size) == shape else None
        return _Cutout(_OLD_DATASETS.get(number or 0, f"number {number}"), shape, starts, [step] * 3, [None] * 3)
    found = _Cutout(plain(file.attrs.get("dataset", "unnamed")), shape, [], [], [])
    for axis, n in zip("zyx", shape, strict=True):
        start, points = plain(file.attrs.get(f"{axis}_start")), None
        if f"{axis}coor" in file.variables:
            points = file.require(f"{axis}coor").read().astype(np.float64).ravel()
            if len(points) != n or not (np.diff(points) > 0).all():
                raise InputError(f"{file.path}: {axis}coor must hold {n} rising positions")
        found.starts.append(None if start is None else start - 1)
        found.steps.append(plain(file.attrs.get(f"{axis}_step", 1 if points is None else None)))
        found.coordinates.append(points)
    return found


def _field(variable: Variable, quantity: str) -> Field:
    """JHTDB puts the components last. Some who pass its data on put them first."""
    channels, shape = [Channel(name=name) for name in _CHANNELS[quantity]], variable.shape
    if len(shape) != 4 or len(channels) not in (shape[0], shape[-1]):
        raise InputError(f"{variable} has shape {shape}, not (z, y, x, {len(channels)}). --dims names other axes.")
    return Field(variable.checked(), "zyxc" if shape[-1] == len(channels) else "czyx", channels)


class Cutouts(Source):
    """One dataset per quantity and time, in any number of files."""

    def __init__(self, claimed: list[File], options: Options) -> None:
        files = [file.path for file in claimed]
        self.entries: dict[tuple[float, str], Field] = {}
        self._mask = options.missing == "mask"
        recent = Recent()
        cutouts = [self._add(hdf5.describe(path, recent), options) for path in files]
        cutout = cutouts[0]
        for path, other in zip(files, cutouts, strict=True):
            if difference := cutout.differs(other):
                raise InputError(f"{files[0]} and {path} cover different regions: {difference}")
        self.times = sorted({time for time, _ in self.entries})
        published = _PUBLISHED.get(cutout.dataset)
        if len(self.times) > 1 and not options.dt and not published:
            raise InputError(f"{files[0]} is from the dataset {cutout.dataset}. Pass --dt, the time per step number.")
        present = {quantity for _, quantity in self.entries}
        self._components = [(q, c) for q, names in _CHANNELS.items() if q in present for c in range(len(names))]
        names = [_CHANNELS[quantity][component] for quantity, component in self._components]
        self.layout = layout = Layout("jhtdb", "cubes", len(self.times), names, cutout.shape)
        layout.described = {c.name: c for c in quantities.with_roles([Channel(name=n) for n in names], "xyz", 3)}
        layout.time, layout.parameters = np.array(self.times), {"dataset": cutout.dataset}
        if published:
            layout.parameters["viscosity"] = published.viscosity
        self._set_grid(files[0], cutout, published.side if published else None, options)

    def _add(self, file: Container, options: Options) -> _Cutout:
        matches = list(filter(None, map(_NAME.fullmatch, file.variables)))
        if not matches:
            raise InputError(f"{file.path} has JHTDB's names, but they are no arrays. --dims names other layouts.")
        kinds = [_OLD_LETTERS[match[1].lower()] if match[1] else match[2].lower() for match in matches]
        fields = [_field(file.variables[match[0]], quantity) for match, quantity in zip(matches, kinds, strict=True)]
        cutout = _cutout(file, tuple(map(fields[0].length, "zyx")))
        step = _PUBLISHED[cutout.dataset].step if cutout.dataset in _PUBLISHED else 1.0
        for match, quantity, field in zip(matches, kinds, fields, strict=True):
            if tuple(map(field.length, "zyx")) != cutout.shape:
                raise InputError(f"{field.variable} has shape {field.variable.shape}, unlike {matches[0][0]}")
            if match[1]:
                time = int(match[3]) * (options.dt or step / _OLD_STEPS_A_FRAME)
            else:
                time = (int(match[3]) - 1) * (options.dt or step)
            first = self.entries.setdefault((round(time, 12), quantity), field)
            if first is not field and not first.variable.equals(field.variable):
                raise InputError(f"{first.variable.path} and {file.path} both hold {match[0]}, with different values")
        return cutout

    def _set_grid(self, path: Path, cutout: _Cutout, side: int | None, options: Options) -> None:
        layout = self.layout
        cell = 2 * math.pi / side if side else None
        spacing: list[float | None] = []
        layout.coordinates = []
        for name, n, start, step, points in zip("zyx", *cutout[1:], strict=True):
            h = cell * step if cell and step else None
            if points is not None and n > 1:
                mean = float(np.ptp(points)) / (n - 1)
                h = h if h and math.isclose(h, mean, rel_tol=0.01) else mean
                if not Axis(name=name, size=n, spacing=h, coordinates=tuple(points)).stretched:
                    points = points[0] + h * np.arange(n)  # the file rounds them to float32
            elif points is None and h and cell and start is not None:
                points = start * cell + h * np.arange(n)
            spacing.append(h)
            layout.coordinates.append(points)
        given = [h for h in spacing if h]
        if given and all(h or n == 1 for h, n in zip(spacing, cutout.shape, strict=True)):
            layout.spacing = [h or given[0] for h in spacing]
        if side and cell and layout.spacing:
            strides = [max(1, round(h / cell)) for h in layout.spacing]
            layout.periods = [None if side % stride else side // stride for stride in strides]
            return
        geometry.measure_source(self, quiet=bool(options.periodic))
        if layout.spacing or options.spacing:
            return
        if not all(layout.periods or [None]):
            raise InputError(f"{path} does not give its grid spacing. Pass --spacing.")
        layout.spacing = geometry.candidate_spacings(layout.space, layout.periods or [])[0]
        layout.notes.append("The files give no spacing, so the box is taken as 2π long. --spacing sets it.")

    def _entry(self, frame: int, channel: int) -> Field:
        time, quantity = self.times[frame], self._components[channel][0]
        if (time, quantity) not in self.entries:
            raise InputError(f"no file holds the {quantity} at t = {time:g}. Add it, or narrow --channels or --frames.")
        return self.entries[time, quantity]

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:
        for frame in frames:
            for channel in channels:
                self._entry(frame, channel)

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        for row, frame in enumerate(frames):
            self.check(frames[row : row + 1], channels)
            targets: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
            for column, channel in enumerate(channels):
                quantity, component = self._components[channel]
                targets[quantity][component] = out[row, np.newaxis, column]
            for quantity, some in targets.items():
                self.entries[self.times[frame], quantity].read(0, range(1), region, some)
            for channel, cube in zip(channels, out[row], strict=True):
                missing = cube == _MISSING
                if self._mask:
                    cube[missing] = np.nan
                elif missing.any():
                    raise InputError(
                        f"{self.where(frame, channel)} holds -999.9, JHTDB's mark for data that it failed to give. "
                        "Download it again, or pass --missing mask."
                    )

    def where(self, frame: int, channel: int) -> str:
        return str(self._entry(frame, channel).variable)


scan = Cutouts
