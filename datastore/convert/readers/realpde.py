"""RealPDE's runs: one HDF5 file per trajectory, named <Re>_<angle>.h5."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from datastore.common.errors import InputError
from datastore.convert.readers import dimensions, hdf5, naming
from datastore.convert.readers.contents import Field, evenly_spaced
from datastore.convert.readers.file import File
from datastore.convert.readers.variable import Container, Recent
from datastore.convert.selection import MAX_FRAMES, Options
from datastore.convert.source import Layout, Region, Source
from datastore.format.metadata import Parameter, Trajectory

_NAME = re.compile(r"(\d+)_(-?\d+(?:\.\d+)?)")


def _grid_shows_axis_order(file: Container) -> bool:
    """Whether x and y bear out that the fields are (frames, y, x)."""
    space = file.variables["u"].shape[1:]
    if len(space) != 2 or not {"x", "y"} <= file.variables.keys():
        return False
    shapes = file.variables["y"].shape, file.variables["x"].shape
    if shapes == (space, space):
        corner = file.variables["x"].read((slice(0, 2, 1), slice(0, 2, 1)))
        return bool(np.ptp(corner[0]) > np.ptp(corner[:, 0]))
    return shapes == (space[:1], space[1:]) and space[0] != space[1]


def claims(file: File) -> bool:
    if not {"u", "v"} <= set(file.datasets):
        return False
    found = hdf5.describe(file.path, Recent())
    if not {"u", "v"} <= found.variables.keys() or found.variables["u"].dims or len(found.variables["u"].shape) != 3:
        return False
    if "w" not in found.variables and (_NAME.match(file.name) or "aoa" in found.variables):
        return True
    others = {variable.name for variable in dimensions.candidates(found) if len(variable.shape) > 2} - set("uvp")
    return not others and _grid_shows_axis_order(found)


class _Run(NamedTuple):
    path: Path
    parameters: dict[str, Parameter]
    #: u, v and perhaps p.
    fields: dict[str, Field]
    shape: tuple[int, ...]
    time: np.ndarray | None
    #: (Δy, Δx), signed.
    steps: list[float] | None


def _steps(file: Container) -> list[float]:
    x, y = (file.require(name).read().astype(np.float64) for name in "xy")
    lines = (y[:, 0] if y.ndim == 2 else y, x[0] if x.ndim == 2 else x)
    steps = [float(np.diff(line).mean()) for line in lines]
    for line, step in zip(lines, steps, strict=True):
        if not step or not np.allclose(np.diff(line), step, rtol=0.02, atol=0):
            raise InputError(
                f"{file.path}: x must advance evenly along the last axis, and y along the one before. "
                "For any other grid, name the axes, as in --dims t,y,x."
            )
    return steps


def _run(file: Container) -> _Run:
    path = file.path
    fields = {name: Field(file.require(name), "tyx", []) for name in "uvp" if name in file.variables}
    shape = fields["u"].variable.shape
    for field in fields.values():
        if field.variable.shape != shape or not 0 < shape[0] <= MAX_FRAMES:
            raise InputError(f"{field.variable} has shape {field.variable.shape}; u, v and p must share (frames, y, x)")
    parameters: dict[str, Parameter] = {"name": path.stem}
    for name in ("re", "aoa"):
        if name in file.variables and file.variables[name].size:
            parameters[name] = float(file.require(name).read().flat[0])
    if match := _NAME.match(path.stem):  # splits go by the nominal values in the name
        parameters |= {"measured_re": parameters.get("re"), "re": int(match[1]), "aoa": float(match[2])}
    else:
        parameters |= naming.parameters(path.absolute().parent.name) | naming.parameters(path.stem)
    time = file.require("t").read().ravel().astype(np.float64) if "t" in file.variables else None
    if time is not None and (len(time) != shape[0] or not np.isfinite(time).all()):
        raise InputError(f"{path}: t must hold one finite time for each of the {shape[0]} frames")
    has_grid = {"x", "y"} <= file.variables.keys() and min(shape[1:]) > 1
    return _Run(path, parameters, fields, shape, time, _steps(file) if has_grid else None)


def _velocity_digest(run: _Run, frames: range) -> int:
    digest = xxhash.xxh3_64(str(run.shape).encode())
    index = (slice(frames.start, frames.stop, 1), *(slice(0, n, 1) for n in run.shape[1:]))
    for name in "uv":
        variable = run.fields[name].variable
        for piece in variable.pieces(index):
            digest.update(variable.read(piece).astype("<f4").tobytes())
    return digest.intdigest()


def _distinct(runs: list[_Run], notes: list[str]) -> list[_Run]:
    """Leaves out each run whose velocities repeat an earlier one's. Only runs that end alike are read in full."""
    kept: list[_Run] = []
    by_ending: dict[int, list[_Run]] = {}
    for run in runs:
        frames = range(run.shape[0])
        alike = by_ending.setdefault(_velocity_digest(run, frames[-1:]), [])
        twin = next((o for o in alike if _velocity_digest(o, frames) == _velocity_digest(run, frames)), None)
        if twin:
            notes.append(f"Left out {run.path.name}: it repeats the measurements of {twin.path.name}.")
        else:
            alike.append(run)
            kept.append(run)
    return kept


class Runs(Source):
    """The runs in order of Reynolds number and angle, each as (frames, y, x)."""

    def __init__(self, claimed: list[File], options: Options) -> None:
        files = [file.path for file in claimed]
        notes: list[str] = []
        recent = Recent()
        found = [_run(hdf5.describe(path, recent)) for path in files]
        found.sort(key=lambda run: (run.parameters.get("re", 0), run.parameters.get("aoa", 0)))
        self.runs = runs = _distinct(found, notes)
        first = runs[0]
        for run in runs:
            moved = run.steps and first.steps and not np.allclose(run.steps, first.steps, rtol=1e-3, atol=0)
            if run.shape[1:] != first.shape[1:] or (moved and not options.spacing):
                grids = [f"{r.path} ({r.shape[1:]}, spacing {r.steps})" for r in (first, run)]
                raise InputError(f"{grids[0]} and {grids[1]} are on different grids")
        self.edges = np.cumsum([0, *(run.shape[0] for run in runs)])
        channels = list(max(runs, key=lambda run: len(run.fields)).fields)
        self.layout = layout = Layout("realpde", "runs", int(self.edges[-1]), channels, first.shape[1:], notes=notes)
        layout.masked = any(field.variable.marks_missing for run in runs for field in run.fields.values())
        if first.steps:
            layout.spacing = [abs(h) for h in first.steps]
            layout.coordinates = [
                h * np.arange(n) if h < 0 else None for h, n in zip(first.steps, layout.space, strict=True)
            ]
            notes += [f"{axis} falls along its axis." for axis, h in zip("yx", first.steps, strict=True) if h < 0]
        elif not options.spacing:
            notes.append("The files give no grid, so the spacing is 1. --spacing sets it.")
        layout.trajectories = [
            Trajectory(start=start, stop=start + run.shape[0], parameters=run.parameters)
            for start, run in zip(self.edges.tolist(), runs, strict=False)
        ]
        if splits := naming.own_splits([run.path for run in runs]):
            layout.splits = naming.as_splits(splits, [trajectory.frames for trajectory in layout.trajectories])
        times = [self._time(run, options) for run in runs]
        steps = [(run, np.diff(time)) for run, time in zip(runs, times, strict=True) if len(time) > 1]
        layout.time = np.concatenate(times)
        layout.dt = float(f"{steps[0][1].mean():.7g}") if steps else None
        for run, step in steps:
            if not np.allclose(step, layout.dt or np.nan, rtol=0.05, atol=0):
                raise InputError(f"{run.path}: t does not advance by {layout.dt} at every frame. --dt overrides it.")

    @staticmethod
    def _time(run: _Run, options: Options) -> np.ndarray:
        if options.dt:
            return np.arange(run.shape[0]) * options.dt
        if run.time is None:
            raise InputError(f"{run.path} has no times (t). Pass --dt.")
        return run.time

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:
        for run in self.runs:
            if max(channels) >= len(run.fields):
                raise InputError(f"{run.path} has no p, though other runs do. Pass --channels u,v.")

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        cuts = np.searchsorted(frames, self.edges)
        for owner in np.flatnonzero(np.diff(cuts)):
            rows = slice(cuts[owner], cuts[owner + 1])
            local = evenly_spaced(frames[rows] - self.edges[owner])
            for column, channel in enumerate(channels):
                self.runs[owner].fields[self.layout.channels[channel]].read(0, local, region, {0: out[rows, column]})

    def where(self, frame: int, channel: int) -> str:
        owner = np.searchsorted(self.edges, frame, side="right") - 1
        return f"{self.runs[owner].path}: {self.layout.channels[channel]}[{frame - self.edges[owner]}]"


scan = Runs
