"""The part of a source that the user asked for: channels, frames, crop and stride, and the trajectories in it."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from datastore.common.errors import InputError
from datastore.common.settings import Settings
from datastore.convert.source import Layout, Source

#: A gap of more steps than this starts a new trajectory; a shorter one means that files are missing.
LONGEST_GAP = 10
MAX_FRAMES = 50_000_000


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
        self._choose_channels(options.channels or whole.channels)
        self._choose_region(whole, options)
        self._choose_frames(whole, options)
        source.check(self.frames, self.channels)

    def read(self, frames: range) -> np.ndarray:
        out = np.empty((len(frames), len(self.channels), *self.layout.space), self.layout.dtype)
        with np.errstate(over="ignore"):  # a float64 beyond float32 becomes infinite, which the writer reports
            self.source.read(self.frames[frames.start : frames.stop], self.channels, self.region, out)
        return out

    def where(self, frame: int, channel: int) -> str:
        return self.source.where(int(self.frames[frame]), self.channels[channel])

    def _choose_channels(self, names: list[str]) -> None:
        known = self.source.layout.channels
        if not set(names) <= set(known) or len(set(names)) < len(names):
            raise InputError(f"--channels {','.join(names)}: name each once, from {', '.join(known)}")
        self.channels = [known.index(name) for name in names]
        self.layout.channels = list(names)

    def _choose_region(self, whole: Layout, options: Options) -> None:
        dims = len(whole.space)
        if not dims and (options.crop or options.stride != [1]):
            raise InputError("--crop and --stride need a grid, and a point set has none; use --frames")
        crops = _per_axis((options.crop or ":").split(","), dims, "--crop")
        strides = _per_axis(options.stride, dims, "--stride")
        spans = []
        for n, text, stride in zip(whole.space, crops, strides, strict=True):
            cut = parse_slice(text, "--crop")
            if max(abs(cut.start or 0), abs(cut.stop or 0)) > n or not range(n)[cut]:
                raise InputError(f"--crop {text} does not fit an axis of {n} points (the grid is {whole.space})")
            spans.append(range(n)[cut][::stride])
        self.region = tuple(slice(span.start, span.stop, span.step) for span in spans)
        self.layout.space = tuple(map(len, spans))
        spacing = _per_axis(options.spacing or whole.spacing or [1.0], dims, "--spacing")
        self.layout.spacing = [h * span.step for h, span in zip(spacing, spans, strict=True)]
        periods = whole.periods or [None] * dims
        wraps = [len(span) * span.step == period for span, period in zip(spans, periods, strict=True)]
        if options.periodic:
            wraps = [axis in options.periodic for axis in "zyx"[3 - dims :]]
        self.layout.periods = [len(span) if wrap else None for span, wrap in zip(spans, wraps, strict=True)]

    def _choose_frames(self, whole: Layout, options: Options) -> None:
        cut = parse_slice(options.frames or ":", "--frames")
        spans = [range(*entry["frames"])[cut] for entry in whole.trajectories] or [range(whole.frames)[cut]]
        self.frames = np.concatenate([np.arange(span.start, span.stop, span.step) for span in spans])
        layout = self.layout
        layout.frames = len(self.frames)
        if not layout.frames:
            raise InputError(f"--frames {options.frames} selects nothing")
        if whole.label is not None:
            layout.label = whole.label[self.frames]
        if whole.splits is not None:
            layout.splits = {
                name: [range(*self._moved(s.start, s.stop)) for s in v] for name, v in whole.splits.items()
            }
        moved = [entry | {"frames": self._moved(*entry["frames"])} for entry in whole.trajectories]
        layout.trajectories = [entry for entry in moved if range(*entry["frames"])]
        if whole.time is None:
            return
        layout.time = whole.time[self.frames]
        layout.dt = whole.dt * (cut.step or 1) if whole.dt else None
        if not whole.trajectories:
            self._find_trajectories(whole.time, cut.step or 1, options.split_gaps)

    def _moved(self, start: int, stop: int) -> list[int]:
        return np.searchsorted(self.frames, [start, stop]).tolist()

    def _find_trajectories(self, all_times: np.ndarray, every: int, split_gaps: bool) -> None:
        """Cuts at gaps in time, and sets the time step from what is left."""
        layout, time = self.layout, all_times[self.frames]
        gaps = np.diff(time)
        step = np.diff(all_times).min(initial=np.inf) * every
        steps = gaps / step
        breaks = np.flatnonzero(steps > 1.2)  # a fifth of a step allows for times that were rounded in file names
        for index in breaks:
            if steps[index] <= LONGEST_GAP + 0.5 and not split_gaps:
                raise InputError(
                    f"frames are missing between t = {time[index]:g} ({self.where(int(index), 0)}) and t = "
                    f"{time[index + 1]:g}, where the step is {step:g}. Add them, or pass --split-gaps to start a new "
                    "trajectory at each gap."
                )
        edges = [0, *(breaks + 1).tolist(), len(time)]
        layout.trajectories = [{"frames": list(pair)} for pair in itertools.pairwise(edges)]
        if len(breaks):
            layout.notes.append(f"Gaps in time separate {len(breaks) + 1} trajectories.")
        if len(breaks) < len(gaps):
            layout.dt = float(f"{np.delete(gaps, breaks).mean():.9g}")
