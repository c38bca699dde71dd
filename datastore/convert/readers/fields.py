"""A source of fields on one grid, from any number of files whose contents are known."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datastore.common.errors import InputError
from datastore.convert import geometry
from datastore.convert.readers import naming, quantities, runs
from datastore.convert.readers.contents import Contents, Field, evenly_spaced
from datastore.convert.readers.interpretation import picks
from datastore.convert.selection import MAX_FRAMES, Options
from datastore.convert.source import Layout, Region, Source
from datastore.format.metadata import Channel, Kind, Trajectory, axis_names

#: Files of one grid may differ by this share of a cell, as rounding makes them.
SAME_POSITION = 0.02
#: More channels than this are surely frames, or an axis mistaken for the components.
_MOST_CHANNELS = 256


class _Supply(NamedTuple):
    """Where some frames of one channel come from."""

    start: int
    stop: int
    field: Field
    sample: int
    component: int


def _supplies(placed: Sequence[runs.Placed], offset: int) -> dict[str, list[_Supply]]:
    """By channel, in order of frames."""
    found: dict[str, list[_Supply]] = defaultdict(list)
    for field, sample, frames in placed:
        for component, channel in enumerate(field.channels):
            earlier = found[channel.name]
            if earlier and earlier[-1].stop > offset + frames.start:
                raise InputError(
                    f"{earlier[-1].field.variable} and {field.variable.name} both give a channel {channel.name}. "
                    "Choose one with --var NAME, or rename it with --var NAME=a,b."
                )
            earlier.append(_Supply(offset + frames.start, offset + frames.stop, field, sample, component))
    return found


def _check_same_grid(files: Sequence[Contents]) -> None:
    first = files[0].grid
    for file in files[1:]:
        if file.grid.letters != first.letters:
            raise InputError(f"{files[0].path} and {file.path} are on different grids: they span different axes")
        if file.grid.space != first.space:
            raise InputError(
                f"{files[0].path} and {file.path} are on different grids, of {first.space} and {file.grid.space} "
                "points. Convert each into its own store."
            )
        for axis in first.coordinates.keys() & file.grid.coordinates.keys():
            ours, theirs = first.coordinates[axis], file.grid.coordinates[axis]
            if len(ours) > 1 and np.abs(ours - theirs).max() > SAME_POSITION * np.ptp(ours) / len(ours):
                raise InputError(f"{files[0].path} and {file.path} are on different grids: their {axis} differ")
        if file.grid.spacing != first.spacing:
            raise InputError(f"{files[0].path} and {file.path} are on different grids: their spacings differ")


def _check_same_units(files: Sequence[Contents]) -> None:
    first: dict[str, tuple[str, Contents]] = {}
    for file in files:
        units = {channel.name: channel.unit for each in (*file.fields, *file.constants) for channel in each.channels}
        units |= {"its times": file.time_unit and file.time_unit.partition(" since ")[0], "its grid": file.grid.unit}
        for name, unit in units.items():
            if unit and first.setdefault(name, (unit, file))[0] != unit:
                expected, other = first[name]
                raise InputError(
                    f"{other.path} gives {name} in {expected}, but {file.path} in {unit}. Save them in the same units."
                )


def _check_lengths(file: Contents) -> None:
    for each in (*file.fields, *file.constants):
        if not each.variable.size:
            raise InputError(f"{each.variable} is empty: it has the shape {each.variable.shape}")
        for axis, most, counted in (("t", file.frames, "frames"), ("n", file.samples, "trajectories")):
            if each.length(axis) not in (1, most):
                raise InputError(
                    f"{each.variable} has {each.length(axis)} {counted}, but other variables have {most}. "
                    "Choose those that go together with --var."
                )


def _renamed(channels: Sequence[Channel], names: Sequence[str]) -> list[Channel]:
    if len(set(names) - {""}) != len(names) or len(names) != len(channels):
        known = ", ".join(channel.name for channel in channels)
        raise InputError(f"--names {','.join(names)}: give a name of its own to each of {known}")
    return [channel.model_copy(update={"name": name}) for channel, name in zip(channels, names, strict=True)]


def _refuse_swaps(old: Sequence[str], new: Sequence[str]) -> None:
    """One variable under another's name shows that the user expects the channels in another order."""
    taken = {name.lower() for name in old}
    for before, after in zip(old, new, strict=False):
        if after.lower() in taken - {before.lower()}:
            raise InputError(
                f"--names {','.join(new)} would call {before} {after}, since the channels come in the order "
                f"{', '.join(old)}. Name them in that order, or each with --var OLD=NEW."
            )


class Fields(Source):
    """Reads each channel of each frame from the variable that holds it."""

    def __init__(self, files: Sequence[Contents], options: Options) -> None:
        first = files[0]
        if (frames := sum(file.samples * file.frames for file in files)) > MAX_FRAMES:
            raise InputError(f"{first.path} claims {frames:,} frames; a store holds up to {MAX_FRAMES:,}")
        _check_same_grid(files)
        _check_same_units(files)
        for file in files:
            _check_lengths(file)
        found = runs.assemble(files, options.dt)
        kind: Kind = "snapshots" if first.independent else "cubes" if len(first.grid.shape) == 3 else "runs"
        self.layout = layout = Layout(first.format, kind, sum(len(run.time) for run in found), [], first.grid.space)
        layout.notes = list(dict.fromkeys(note for file in files for note in file.notes))
        layout.masked = any(each.variable.marks_missing for file in files for each in (*file.fields, *file.constants))
        spans = self._place(found)
        self._name_channels(first, options)
        if splits := [run.split for run in found if run.split]:
            layout.splits = naming.as_splits(splits, spans)
        if first.independent:
            if layout.constants:
                layout.notes.append(f"Left out {', '.join(c.name for c in layout.constants)}, which have no n axis.")
                layout.constants = []
        else:
            self._set_times(files, found, spans)
        self._set_grid(first, options)

    def _place(self, found: Sequence[runs.Run]) -> list[range]:
        """Notes where each channel's frames come from, and gives each run's frames."""
        self._constants: list[list[_Supply]] = []
        spans: list[range] = []
        names, constant_names = (list(_supplies(placed, 0)) for placed in (found[0].fields, found[0].constants))
        self._supplies: list[list[_Supply]] = [[] for _ in names]
        for run in found:
            start = spans[-1].stop if spans else 0
            spans.append(range(start, start + len(run.time)))
            varying, constant = _supplies(run.fields, start), _supplies(run.constants, 0)
            if varying.keys() != set(names) or constant.keys() != set(constant_names):
                raise InputError(
                    f"{found[0].path} holds {', '.join(names + constant_names)}, but {run.path} holds "
                    f"{', '.join([*varying, *constant])}. Choose the variables that both have with --var."
                )
            for supplies, name in zip(self._supplies, names, strict=True):
                supplies += varying[name]
            self._constants.append([constant[name][0] for name in constant_names])
        return spans

    def _name_channels(self, first: Contents, options: Options) -> None:
        layout, grid = self.layout, first.grid
        if len(self._supplies) > _MOST_CHANNELS:
            raise InputError(f"{first.path} would give {len(self._supplies):,} channels. Check --dims, or pass --var.")

        def described(supplies: Sequence[_Supply]) -> list[Channel]:
            return [supply.field.channels[supply.component] for supply in supplies]

        channels = described([supplies[0] for supplies in self._supplies])
        variables = [supplies[0].field.variable for supplies in self._supplies]
        one_array = all(variable is variables[0] for variable in variables)
        if options.names and one_array:  # its components are named as they lie in it
            channels = _renamed(channels, options.names)
        order = list(range(len(channels)))
        if chosen := list(picks(options.var)):
            order.sort(
                key=lambda i: chosen.index(variables[i].name if variables[i].name in chosen else variables[i].leaf)
            )
        elif not first.ordered and not (options.names and one_array):
            order = quantities.usual_order(quantities.with_roles(channels, grid.letters, len(grid.shape)))
        self._supplies, channels = [self._supplies[i] for i in order], [channels[i] for i in order]
        if options.names and not one_array:
            if not chosen:
                _refuse_swaps([channel.name for channel in channels], options.names)
            channels = _renamed(channels, options.names)
        channels = quantities.with_roles(channels, grid.letters, len(grid.shape))
        layout.channels = [channel.name for channel in channels]
        layout.described = {channel.name: channel for channel in channels}
        layout.constants = quantities.with_roles(described(self._constants[0]), grid.letters, len(grid.shape))
        if numbered := [channel.name for channel in channels if channel.name.endswith("_0")]:
            layout.notes.append(
                f"Nothing says what {numbered[0]} and its fellows are, so they count as scalars. "
                "Names such as --names u,v,p mark a vector."
            )

    def _set_times(self, files: Sequence[Contents], found: Sequence[runs.Run], spans: Sequence[range]) -> None:
        layout, first = self.layout, files[0]
        layout.time, layout.time_unit = np.concatenate([run.time for run in found]), first.time_unit
        if first.dated and np.isfinite(layout.time).all() and layout.time.min() != 0:
            origin = min(np.nanmin(file.time) for file in files if file.time is not None)  # before --dt rescaled it
            layout.parameters["time_origin"] = str(np.datetime64(round(origin * 1e6), "us"))
            layout.time = (layout.time - layout.time.min()).round(6)
        layout.trajectories = [
            Trajectory(start=span.start, stop=span.stop, parameters=run.parameters)
            for run, span in zip(found, spans, strict=True)
        ]
        if any(not run.timed and len(run.time) > 1 for run in found):
            layout.notes.append("The files give no time step, so it is 1. --dt sets it.")

    def _set_grid(self, first: Contents, options: Options) -> None:
        layout, grid = self.layout, first.grid
        names = axis_names(len(layout.space))
        layout.coordinates, layout.length_unit = [grid.coordinates.get(axis) for axis in names], grid.unit
        spacing = dict(grid.spacing)
        for axis, points in grid.coordinates.items():
            if len(points) > 1:
                spacing[axis] = float(np.ptp(points)) / (len(points) - 1)
        layout.spacing = [spacing.get(axis, 1.0) for axis in names]
        if (unknown := [axis for axis in names if axis not in spacing]) and not options.spacing:
            layout.notes.append(f"The files give no spacing along {', '.join(unknown)}, so it is 1. --spacing sets it.")
        stored = [axis for axis in first.fields[0].axes if axis in names]
        if len(stored) == 3:
            layout.transposition = [stored.index(axis) for axis in names]
        if grid.periodic:
            layout.periods = [grid.shape[axis] if grid.periodic[axis] else None for axis in names]
            layout.walls = [grid.walls.get(axis, (False, False)) for axis in names]
        else:
            geometry.measure_source(self, quiet=bool(options.periodic))

    def _supply(self, frame: int, channel: int) -> int:
        return bisect.bisect_right(self._supplies[channel], frame, key=lambda supply: supply.start) - 1

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        # The components of one variable are read together, since they often lie side by side in the file.
        reads: dict[tuple[int, int], tuple[_Supply, range, dict[int, np.ndarray]]] = {}
        for column, channel in enumerate(channels):
            first, last = self._supply(frames[0], channel), self._supply(frames[-1], channel)
            for supply in self._supplies[channel][first : last + 1]:
                rows = slice(*np.searchsorted(frames, [supply.start, supply.stop]))
                if rows.start < rows.stop:
                    local = evenly_spaced(frames[rows] - supply.start)
                    _, _, targets = reads.setdefault((supply.start, id(supply.field)), (supply, local, {}))
                    targets[supply.component] = out[rows, column]
        for supply, local, targets in reads.values():
            supply.field.read(supply.sample, local, region, targets)

    def read_constants(self, trajectory: int, region: Region, out: np.ndarray) -> None:
        for supply, target in zip(self._constants[trajectory], out, strict=True):
            supply.field.read(supply.sample, range(1), region, {supply.component: target[np.newaxis]})

    def where(self, frame: int, channel: int) -> str:
        supply = self._supplies[channel][self._supply(frame, channel)]
        place = [f"trajectory {supply.sample}"] if supply.field.length("n") > 1 else []
        place += [f"frame {frame - supply.start}"] if supply.stop - supply.start > 1 else []
        return ", ".join([str(supply.field.variable), *place])
