"""RealPDE's runs: one HDF5 file per trajectory, named <Re>_<angle>.h5."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datastore.common.errors import InputError
from datastore.convert.readers.file import File, hdf5, stored
from datastore.convert.selection import MAX_FRAMES, Options
from datastore.convert.source import Layout, Region, Source

_NAME = re.compile(r"(\d+)_(-?\d+(?:\.\d+)?)")


def claims(file: File) -> bool:
    return {"u", "v"} <= set(file.datasets)


class _Run(NamedTuple):
    path: Path
    parameters: dict[str, Any]
    channels: list[str]
    shape: tuple[int, ...]
    time: np.ndarray | None
    #: (Δy, Δx), signed.
    steps: list[float] | None


def _inspect(path: Path) -> _Run:
    with hdf5(path) as file:
        channels = [name for name in "uvp" if name in file]
        shape = stored(file, "u").shape
        for name in channels:
            if stored(file, name).shape != shape or len(shape) != 3 or not 0 < shape[0] <= MAX_FRAMES:
                raise InputError(f"{path}: {name} has shape {file[name].shape}; u, v and p must share (frames, y, x)")
        parameters: dict[str, Any] = {"name": path.stem}
        for name in ("re", "aoa"):
            if name in file and stored(file, name).size:
                parameters[name] = float(np.ravel(file[name])[0])
        if match := _NAME.match(path.stem):  # splits go by the nominal values in the name
            parameters |= {"measured_re": parameters.get("re"), "re": int(match[1]), "aoa": float(match[2])}
        time = np.ravel(stored(file, "t")).astype(np.float64) if "t" in file else None
        if time is not None and (len(time) != shape[0] or not np.isfinite(time).all()):
            raise InputError(f"{path}: t must hold one finite time for each of the {shape[0]} frames")
        steps = None
        if "x" in file and "y" in file and min(shape[1:]) > 1:
            x, y = (np.asarray(stored(file, name), np.float64) for name in "xy")
            lines = (y[:, 0] if y.ndim == 2 else y, x[0] if x.ndim == 2 else x)
            steps = [float(np.diff(line).mean()) for line in lines]
            if not all(
                h and np.allclose(np.diff(line), h, rtol=0.02, atol=0) for line, h in zip(lines, steps, strict=True)
            ):
                raise InputError(f"{path}: x must advance evenly along the last axis, and y along the one before")
    return _Run(path, parameters, channels, shape, time, steps)


def _velocity_digest(run: _Run, frames: range) -> int:
    digest = xxhash.xxh3_64(str(run.shape).encode())
    with hdf5(run.path) as file:
        for start in frames[::64]:
            for name in "uv":
                digest.update(file[name][start : min(start + 64, frames.stop)].astype("<f4").tobytes())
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
    def __init__(self, files: list[Path], options: Options) -> None:
        notes: list[str] = []
        found = sorted(map(_inspect, files), key=lambda r: (r.parameters.get("re", 0), r.parameters.get("aoa", 0)))
        self.runs = runs = _distinct(found, notes)
        first = runs[0]
        for run in runs:
            moved = (
                run.steps and first.steps and not options.spacing and not np.allclose(run.steps, first.steps, 1e-3, 0)
            )
            if run.shape[1:] != first.shape[1:] or moved:
                grids = [f"{r.path} ({r.shape[1:]}, spacing {r.steps})" for r in (first, run)]
                raise InputError(f"{grids[0]} and {grids[1]} are on different grids")
        self.edges = np.cumsum([0, *(run.shape[0] for run in runs)])
        channels = max((run.channels for run in runs), key=len)
        self.layout = layout = Layout("realpde", "runs", int(self.edges[-1]), channels, first.shape[1:], notes=notes)
        if first.steps:
            layout.spacing = [abs(h) for h in first.steps]
            notes += [f"{axis} falls along its axis." for axis, h in zip("yx", first.steps, strict=True) if h < 0]
        elif not options.spacing:
            notes.append("The files give no grid, so the spacing is 1. --spacing sets it.")
        layout.trajectories = [{"frames": self.edges[i : i + 2].tolist(), **r.parameters} for i, r in enumerate(runs)]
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

    def _owners(self, frames: Any) -> Any:
        return np.searchsorted(self.edges, frames, side="right") - 1

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:
        for run in self.runs:
            if max(channels) >= len(run.channels):
                raise InputError(f"{run.path} has no p, though other runs do. Pass --channels u,v.")

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        owners = self._owners(frames)
        for owner in np.unique(owners):
            rows = np.flatnonzero(owners == owner)
            local = frames[rows] - self.edges[owner]
            span = slice(local[0], local[-1] + 1, local[1] - local[0] if len(local) > 1 else 1)
            with hdf5(self.runs[owner].path) as file:
                for index, channel in enumerate(channels):
                    out[rows[0] : rows[-1] + 1, index] = file[self.layout.channels[channel]][span][(..., *region)]

    def where(self, frame: int, channel: int) -> str:
        owner = self._owners(frame)
        return f"{self.runs[owner].path}: {self.layout.channels[channel]}[{frame - self.edges[owner]}]"


scan = Runs
