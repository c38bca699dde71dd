"""What one file holds once its axes are known: fields on a grid, their times, and the run's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers.variable import Variable
from datastore.convert.source import Region
from datastore.format.metadata import Channel, Parameter, axis_names

#: Stands for an axis of length 1 that means nothing.
DROPPED = "1"


@dataclass
class Field:
    """A variable whose axes are known, and the channels that it supplies."""

    variable: Variable
    #: A letter per axis: n trajectory, t time, the store's z, y and x, c component (twice in a tensor), or DROPPED.
    axes: str
    channels: list[Channel]

    def length(self, axis: str) -> int:
        """The length along an axis, which is 1 if the variable lacks it."""
        return self.variable.shape[self.axes.index(axis)] if axis in self.axes else 1

    def rename(self, names: Sequence[str] | None) -> None:
        """Gives the channels the names from `--var`, if there are any."""
        if names is None:
            return
        option = f"--var {self.variable.leaf}={','.join(names)}"
        if not all(names):
            raise InputError(f"{option}: a name is blank")
        if len(names) != len(self.channels):
            raise InputError(f"{option}: {self.variable} has {len(self.channels)} component(s)")
        self.channels = [old.model_copy(update={"name": new}) for old, new in zip(self.channels, names, strict=True)]

    def read(self, sample: int, frames: range, region: Region, targets: dict[int, np.ndarray]) -> None:
        """Fills the target of each component, (frames, *region). Along an axis that it lacks, a field is repeated."""
        order = "t" + axis_names(len(region))
        wanted = dict(zip(order, (slice(frames.start, frames.stop, frames.step), *region), strict=True))
        component_axes = [axis for axis, letter in enumerate(self.axes) if letter == "c"]
        component_shape = [self.variable.shape[axis] for axis in component_axes]
        places = {c: dict(zip(component_axes, np.unravel_index(c, component_shape), strict=True)) for c in targets}

        index: list[int | slice] = []
        for axis, (letter, n) in enumerate(zip(self.axes, self.variable.shape, strict=True)):
            if letter == "c":
                used = [int(place[axis]) for place in places.values()]
                index.append(slice(min(used), max(used) + 1, 1))
            elif n == 1:
                index.append(0)
            else:
                index.append(sample if letter == "n" else slice(*wanted[letter].indices(n)))

        for piece in self.variable.pieces(tuple(index)):
            values = self.variable.read(piece)
            cuts = {axis: cut for axis, cut in enumerate(piece) if isinstance(cut, slice)}
            spans = {self.axes[a]: _within(cut, index[a]) for a, cut in cuts.items() if a not in component_axes}
            transposition = [list(spans).index(letter) for letter in order if letter in spans]
            repeated = [axis for axis, letter in enumerate(order) if letter not in spans]
            destination = tuple(spans.get(letter, slice(None)) for letter in order)
            for component, place in places.items():
                if all(cuts[axis].start <= at < cuts[axis].stop for axis, at in place.items()):
                    pick = tuple(
                        place[axis] - cut.start if axis in place else slice(None) for axis, cut in cuts.items()
                    )
                    targets[component][destination] = np.expand_dims(values[pick].transpose(transposition), repeated)


def _within(part: slice, whole: int | slice) -> slice:
    """The positions, among the entries that `whole` picks, of those that `part` picks."""
    assert isinstance(whole, slice)
    first = (part.start - whole.start) // whole.step
    return slice(first, first + len(range(part.start, part.stop, part.step)))


def evenly_spaced(frames: Sequence[int] | np.ndarray) -> range:
    """Frame numbers that rise by a fixed step, as a range."""
    step = int(frames[1] - frames[0]) if len(frames) > 1 else 1
    return range(int(frames[0]), int(frames[-1]) + 1, step)


@dataclass
class Grid:
    """What a file says about its grid. Each dictionary is keyed by the store's axis, and lacks what is not said."""

    shape: dict[str, int]
    coordinates: dict[str, np.ndarray] = field(default_factory=dict)
    spacing: dict[str, float] = field(default_factory=dict)
    periodic: dict[str, bool] = field(default_factory=dict)
    walls: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    unit: str | None = None
    #: The source's letters for the store's x, y and z. They differ for a plane such as (z, x).
    letters: str = "xyz"

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axis_names(len(self.shape)))


@dataclass
class Contents:
    """The fields of one file. It holds one frame, or some frames of one or of several trajectories."""

    path: Path
    format: str
    fields: list[Field]
    grid: Grid
    #: Fields that do not change within a trajectory.
    constants: list[Field] = field(default_factory=list)
    #: (frame,) or (trajectory, frame); None if the file does not say.
    time: np.ndarray | None = None
    time_unit: str | None = None
    #: True if `time` counts seconds from 1970, as calendar dates are turned into.
    dated: bool = False
    #: The time step, where the file gives that in place of times.
    dt: float | None = None
    #: For each name, one value, or one for each trajectory.
    parameters: dict[str, list[Parameter]] = field(default_factory=dict)
    #: True if the frames are independent samples, with no time between them.
    independent: bool = False
    #: True if the format sets the channels' order. Otherwise vectors are put first.
    ordered: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def samples(self) -> int:
        """The number of trajectories."""
        return max(each.length("n") for each in (*self.fields, *self.constants))

    @property
    def frames(self) -> int:
        """The number of frames in each trajectory."""
        return max(each.length("t") for each in self.fields)

    @property
    def is_one_frame(self) -> bool:
        return self.samples == 1 and self.frames == 1

    def parameters_of(self, sample: int) -> dict[str, Parameter]:
        return {key: values[sample if len(values) > 1 else 0] for key, values in self.parameters.items()}
