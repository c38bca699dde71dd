"""FlowRefiner's folders: one .npy file per channel and frame."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError
from datastore.convert import geometry, timeline
from datastore.convert.readers import containers
from datastore.convert.readers.contents import Field
from datastore.convert.readers.file import File
from datastore.convert.readers.variable import Variable
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source

CHANNELS = ["u", "v", "w", "p"]
_NAMES = {
    "fit": re.compile(r"([uvwp])_(-?\d+(?:\.\d+)?)\.npy", re.IGNORECASE),
    "tgv": re.compile(r"img_([uvwp])_dns(\d+)\.npy", re.IGNORECASE),
}


def file_name(style: str, channel: str, number: float, decimals: int = 3) -> str:
    """The name of one channel's file in the style `fit`, by its time, or `tgv`, by its number."""
    return f"{channel}_{number:.{decimals}f}.npy" if style == "fit" else f"img_{channel}_dns{round(number)}.npy"


def claims(file: File) -> bool:
    return any(pattern.fullmatch(file.name) for pattern in _NAMES.values())


def _opened(path: Path) -> Variable:
    variable = containers.npy(path).checked()
    if len(variable.shape) != 3 or not variable.size:
        raise InputError(f"{path} has the shape {variable.shape}, so it is no cube. Name its axes, as in --dims y,x.")
    return variable


class Cubes(Source):
    """Cubes of u, v, w and p. Their axis order and boundaries are measured, since the files give neither."""

    def __init__(self, claimed: list[File], options: Options) -> None:
        files = [file.path for file in claimed]
        self.style = "fit" if _NAMES["fit"].fullmatch(files[0].name) else "tgv"
        self.files: dict[tuple[float, int], Path] = {}
        for path in files:
            if not (match := _NAMES[self.style].fullmatch(path.name)):
                raise InputError(f"{files[0]} and {path} follow different layouts. Convert each into its own store.")
            key = (float(match[2]), CHANNELS.index(match[1].lower()))
            if self.files.setdefault(key, path) != path:
                raise InputError(f"{self.files[key]} and {path} are the same channel of the same frame")
        self.numbers = sorted({number for number, _ in self.files})
        self.shape = _opened(files[0]).shape
        self.layout = layout = Layout(f"flowrefiner-{self.style}", "cubes", len(self.numbers), CHANNELS, self.shape)
        layout.time = np.array(self.numbers)
        if self.style == "tgv":
            layout.time *= options.dt or 1
            layout.parameters["time_per_number"] = options.dt or 1
            layout.notes += [] if options.dt else ["The files give no time step, so it is 1. --dt sets it."]
        elif options.dt:
            layout.time = timeline.with_step(layout.time, options.dt)
        self._measure(options)

    def _measure(self, options: Options) -> None:
        layout, samples = self.layout, []
        for frame in geometry.sample_frames(layout.frames):
            with suppress(InputError):  # `check` reports it, if the frame is wanted
                samples.append([self._cube(frame, channel) for channel in range(3)])
        if not samples:
            layout.notes.append("Without u, v and w, nothing was measured. --axes and --periodic say how the axes lie.")

        def velocities(region: Region) -> np.ndarray:
            out = np.empty((len(samples), 3, *(cut.stop - cut.start for cut in region)), np.float32)
            for frame, channel in np.ndindex(out.shape[:2]):
                with np.errstate(over="ignore"):
                    Field(samples[frame][channel], "zyx", []).read(0, range(1), region, {0: out[frame, None, channel]})
            return out

        boundaries = geometry.measure_boundaries(velocities, self.shape, is_velocity=True)
        spacings = geometry.candidate_spacings(self.shape, [boundary.period for boundary in boundaries])
        order, spacing, residual = geometry.measure_axes(velocities, self.shape, spacings, options.axes)
        if order is None:
            layout.notes.append("The data cannot tell which axis is which, so they stay (z, y, x). --axes sets them.")
        elif not options.axes:
            found = f"({', '.join(order)}), with a relative divergence of {residual:.2f}"
            layout.notes.append(f"Measured axis order of the files: {found}. --axes overrides this.")
        self.order = order = order or "zyx"
        if not options.periodic:
            layout.notes.append(geometry.describe_boundaries(order, boundaries, self.shape))
        if not options.spacing:
            layout.notes.append("The files give no spacing, so the box is taken as 2π long. --spacing sets it.")
        layout.transposition = axes = [order.index(name) for name in "zyx"]
        layout.space = tuple(self.shape[axis] for axis in axes)
        layout.periods = [boundaries[axis].period for axis in axes]
        layout.walls = [boundaries[axis].walls for axis in axes]
        layout.spacing = [spacing[axis] for axis in axes]

    def _cube(self, frame: int, channel: int) -> Variable:
        number = self.numbers[frame]
        if (number, channel) not in self.files:
            present = [name for c, name in enumerate(CHANNELS) if (number, c) in self.files]
            sibling = self.files[number, CHANNELS.index(present[0])]
            name = re.sub("[uvwp]_", f"{CHANNELS[channel]}_", sibling.name, count=1, flags=re.IGNORECASE)
            raise InputError(f"{sibling.with_name(name)} is missing. Add it, or pass --channels {','.join(present)}.")
        values = _opened(self.files[number, channel])
        if values.shape != self.shape:
            first = next(iter(self.files.values()))
            raise InputError(f"{self.where(frame, channel)} has shape {values.shape}, but {first} has {self.shape}")
        return values

    def check(self, frames: np.ndarray, channels: Sequence[int]) -> None:
        for frame in frames:
            for channel in channels:
                self._cube(frame, channel)

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        for i, j in np.ndindex(out.shape[:2]):
            Field(self._cube(frames[i], channels[j]), self.order, []).read(0, range(1), region, {0: out[i, None, j]})

    def where(self, frame: int, channel: int) -> str:
        return str(self.files.get((self.numbers[frame], channel), f"frame {frame}"))


scan = Cubes
