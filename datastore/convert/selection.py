"""The part of a source that the user asked for: channels, frames, crop and stride, and the trajectories in it."""

import dataclasses
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from datastore.common.errors import InputError
from datastore.common.settings import Settings
from datastore.convert import timeline
from datastore.convert.source import Layout, Region, Source
from datastore.format.metadata import Trajectory, axis_names

MAX_FRAMES = 50_000_000
#: The time steps of a store's trajectories may differ by this share.
_SAME_STEP = 0.02


class Options(Settings):
    """The options of `data convert`. Per-axis lists follow the store's order; one value serves every axis.

    A list may also be given as on the command line: `channels="u,v"` is `channels=["u", "v"]`.
    """

    channels: list[str] | None = None
    frames: str | None = None
    crop: str | None = None
    stride: list[PositiveInt] = Field(default=[1])
    dt: PositiveFloat | None = None
    spacing: list[PositiveFloat] | None = None
    axes: Literal["zyx", "zxy", "yzx", "yxz", "xzy", "xyz"] | None = None
    periodic: Annotated[str, Field(pattern="^(none|[xyz]+)$")] | None = None
    split_gaps: bool = False
    dataset: str | None = None
    decimal: Literal[".", ","] | None = None
    #: The variables to take, each as `NAME` or as `NAME=a,b,c` with names for its components.
    var: list[str] | None = None
    #: The source's axes in order: n trajectory, t time, z, y, x, and c component.
    dims: list[Literal["n", "t", "z", "y", "x", "c"]] | None = None
    #: Names for all the channels, in order.
    names: list[str] | None = None
    #: What becomes of missing values. By default those that the source marks are masked, and any other is refused.
    missing: Literal["mask", "refuse"] | None = None

    @field_validator("channels", "stride", "spacing", "dims", "names", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        return [value] if isinstance(value, int | float) else value

    @field_validator("var", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or None

    @field_validator("dims")
    @classmethod
    def _name_a_grid(cls, dims: list[str] | None) -> list[str] | None:
        if dims and (len(set(dims)) < len(dims) or len(set(dims) & set("zyx")) < 2):
            raise ValueError("name each axis once, with two or three of z, y and x")
        return dims

    def identity(self) -> dict[str, Any]:
        """The options as a fingerprint holds them. Those that earlier releases lacked count only when given."""
        unused = {name for name in ("var", "dims", "names", "missing") if getattr(self, name) is None}
        return self.model_dump(exclude=unused)


def parse_slice(text: str, option: str) -> slice:
    """Reads START:STOP[:STEP]. `option` is named if the text is something else."""
    try:
        cut = slice(*(int(part) if part.strip() else None for part in text.split(":")))
    except (ValueError, TypeError):
        cut = None
    if cut is None or ":" not in text or (cut.step is not None and cut.step < 1):
        raise InputError(f"{option}: {text!r} is not a range. Write start:stop, as in Python.")
    return cut


def _per_axis(values: list[Any], dims: int, option: str) -> list[Any]:
    if len(values) not in (1, dims):
        raise InputError(f"{option} has {len(values)} values, but the data has {dims} space axes")
    return values * dims if len(values) == 1 else values


class Selection:
    """A source seen through `Options`. Its `layout` is that of the store to be written."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        whole = source.layout
        if not 0 < whole.frames <= MAX_FRAMES:
            raise InputError(f"the source has {whole.frames:,} frames; a store holds from 1 to {MAX_FRAMES:,}")
        self.layout = dataclasses.replace(whole, notes=list(whole.notes))
        if options.missing == "mask" and whole.kind in ("images", "points"):
            raise InputError(f"--missing mask is for fields on a grid, and the source holds {whole.kind}")
        if options.missing:
            self.layout.masked = options.missing == "mask"
        self._choose_channels(options.channels or whole.channels)
        self._choose_region(whole, options)
        self._choose_frames(whole, options)
        source.check(self.frames, self.channels)

    def read(self, frames: range, region: Region = ()) -> np.ndarray:
        """Some of the store's frames as (frame, channel, *space), whole or within one slice for each of its axes."""
        cuts, shape = self._in_source(region)
        out = np.empty((len(frames), len(self.channels), *shape), self.layout.dtype)
        with np.errstate(over="ignore"):  # a float64 beyond float32 becomes infinite, which the writer reports
            self.source.read(self.frames[frames.start : frames.stop], self.channels, cuts, out)
        return out

    def read_constants(self, trajectory: int, region: Region = ()) -> np.ndarray:
        """The constant fields of one of the store's trajectories, as float32 (constant, *space)."""
        cuts, shape = self._in_source(region)
        out = np.empty((len(self.layout.constants), *shape), np.float32)
        with np.errstate(over="ignore"):
            self.source.read_constants(self._source_trajectories[trajectory], cuts, out)
        return out

    def where(self, frame: int, channel: int) -> str:
        """The place in the user's files of one of the store's frames and channels."""
        return self.source.where(int(self.frames[frame]), self.channels[channel])

    def _in_source(self, region: Region) -> tuple[Region, tuple[int, ...]]:
        """A region of the store's grid as one of the source's, and its shape."""
        spans = [span[cut] for span, cut in zip(self._spans, region, strict=True)] if region else self._spans
        return tuple(slice(span.start, span[-1] + 1, span.step) for span in spans), tuple(map(len, spans))

    def _choose_channels(self, names: list[str]) -> None:
        known = self.source.layout.channels
        if not set(names) <= set(known) or len(set(names)) < len(names):
            raise InputError(f"--channels {','.join(names)}: name each once, from {', '.join(known)}")
        self.channels = [known.index(name) for name in names]
        self.layout.channels = list(names)

    def _choose_region(self, whole: Layout, options: Options) -> None:
        dims, layout = len(whole.space), self.layout
        if not dims and (options.crop or options.stride != [1]):
            raise InputError("--crop and --stride need a grid, and a point set has none; use --frames")
        if options.periodic not in (None, "none") and not set(options.periodic or "") <= set(axis_names(dims)):
            axes = ", ".join(axis_names(dims)) or "none"
            raise InputError(f"--periodic {options.periodic} names an axis that the data lacks (its axes: {axes})")
        crops = _per_axis((options.crop or ":").split(","), dims, "--crop")
        strides = _per_axis(options.stride, dims, "--stride")
        spacings = _per_axis(options.spacing or whole.spacing or [1.0], dims, "--spacing")
        self._spans: list[range] = []
        layout.spacing, layout.periods, layout.walls, layout.coordinates = [], [], [], []
        for axis, (name, n) in enumerate(zip(axis_names(dims), whole.space, strict=True)):
            cut = parse_slice(crops[axis], "--crop")
            cropped = range(n)[cut]
            if max(abs(cut.start or 0), abs(cut.stop or 0)) > n or not cropped:
                raise InputError(f"--crop {crops[axis]} does not fit an axis of {n} points (the grid is {whole.space})")
            span = cropped[:: strides[axis]]
            self._spans.append(span)

            wraps = bool(whole.periods and len(span) * span.step == whole.periods[axis])
            if options.periodic:
                wraps = name in options.periodic
            layout.periods.append(len(span) if wraps else None)
            low, high = whole.walls[axis] if whole.walls and not wraps else (False, False)
            layout.walls.append((low and cropped.start == 0, high and cropped.stop == n))

            points = whole.coordinates[axis] if whole.coordinates else None
            if points is not None and options.spacing:  # the direction stays, or derivatives would change their sign
                points = spacings[axis] * np.arange(n)[::-1] if points[-1] < points[0] else None
            layout.coordinates.append(None if points is None else points[span])
            if points is not None and not options.spacing and 1 < len(span) < n:
                layout.spacing.append(float(np.ptp(points[span])) / (len(span) - 1))
            else:
                layout.spacing.append(spacings[axis] * span.step)
        layout.space = tuple(map(len, self._spans))
        if options.spacing:  # it may be in any unit
            layout.length_unit = None

    def _choose_frames(self, whole: Layout, options: Options) -> None:
        cut = parse_slice(options.frames or ":", "--frames")
        given = [Trajectory.model_validate(entry) for entry in whole.trajectories]
        spans = [trajectory.frames[cut] for trajectory in given] or [range(whole.frames)[cut]]
        self.frames = np.concatenate([np.arange(span.start, span.stop, span.step) for span in spans])
        layout = self.layout
        layout.frames = len(self.frames)
        if not layout.frames:
            raise InputError(f"--frames {options.frames} selects nothing")
        layout.label = None if whole.label is None else whole.label[self.frames]
        layout.time = None if whole.time is None else whole.time[self.frames]
        layout.dt = whole.dt * (cut.step or 1) if whole.dt else None

        # For each of the store's trajectories: which of the source's it comes from, and its frames in the store.
        parts = [(index, moved) for index, each in enumerate(given) if (moved := self._moved(each.frames))]
        if layout.time is not None and (not given or (not whole.dt and whole.kind in ("cubes", "runs"))):
            parts = self._cut_at_gaps(layout.time, parts or [(0, range(layout.frames))], options.split_gaps)
        self._source_trajectories = [index for index, _ in parts] or [0]
        layout.trajectories = [
            Trajectory(start=frames.start, stop=frames.stop, parameters=given[index].parameters if given else {})
            for index, frames in parts
        ]
        if whole.splits is not None:
            starts = np.array([frames.start for _, frames in parts], int)
            layout.splits = {
                name: [piece for span in some for piece in _cut_at(self._moved(span), starts)]
                for name, some in whole.splits.items()
            }

    def _moved(self, frames: range) -> range:
        """The store's frames that come from these of the source."""
        return range(*np.searchsorted(self.frames, [frames.start, frames.stop]).tolist())

    def _cut_at_gaps(self, time: np.ndarray, parts: list[tuple[int, range]], split: bool) -> list[tuple[int, range]]:
        """Cuts trajectories at gaps in time, and sets the time step from what is left."""
        found: list[tuple[int, range]] = []
        steps: list[tuple[float, range]] = []
        for index, frames in parts:
            stretches, step = timeline.divide(time[frames], split, partial(self._where_within, frames))
            found += [(index, frames[stretch.start : stretch.stop]) for stretch in stretches]
            steps += [(step, frames)] if step else []
        if len(found) > len(parts):
            self.layout.notes.append(f"Gaps in time separate {len(found)} trajectories.")
        for step, frames in steps:
            if abs(step / steps[0][0] - 1) > _SAME_STEP:
                raise InputError(
                    f"the time step is {steps[0][0]:g} in {self.where(steps[0][1].start, 0)}, but {step:g} in "
                    f"{self.where(frames.start, 0)}, and a store has one. Convert each into its own store."
                )
        if steps:
            mean = np.average([step for step, _ in steps], weights=[len(frames) for _, frames in steps])
            self.layout.dt = timeline.tidy_step(float(mean), time)
        return found

    def _where_within(self, frames: range, position: int) -> str:
        return self.where(frames[position], 0)


def _cut_at(span: range, starts: np.ndarray) -> list[range]:
    inner = starts[(span.start < starts) & (starts < span.stop)].tolist()
    return [range(start, stop) for start, stop in zip([span.start, *inner], [*inner, span.stop], strict=True)]
