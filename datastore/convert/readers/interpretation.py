"""Reads any file of arrays as fields: their channels, coordinates, times and parameters."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import dimensions, naming, quantities
from datastore.convert.readers.contents import Contents, Field, Grid
from datastore.convert.readers.variable import Container, Variable, plain
from datastore.format.metadata import Channel, Parameter

#: The variables to take, with any names for their components. Empty for all.
Picks = dict[str, list[str] | None]

#: Numbers in a file that describe the file or the solver's progress, and not the flow.
_NOT_A_PARAMETER = re.compile(
    r"t|time|d[txyz]|n_?[txyz]|it|iter(ation)?|step|cycle|frame|index|seed|_.*|.*(version|format).*|matlab_.*",
    re.IGNORECASE,
)
_STANDARD_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def picks(options: Sequence[str] | None) -> Picks:
    """The values of `--var`."""
    parts = (option.partition("=") for option in options or [])
    return {name.strip(): [n.strip() for n in names.split(",")] if names else None for name, _, names in parts}


def _field(container: Container, variable: Variable, axes: str, grid: Grid) -> Field:
    count = variable.shape[axes.index("c")] if "c" in axes else 1
    names = quantities.component_names(variable.leaf, count, grid.letters, len(grid.shape))
    if "c" in axes and variable.dims:
        labels = dimensions.coordinate_of(container, variable, variable.dims[axes.index("c")])
        if labels and not labels.numeric and labels.shape == (count,):
            names = [str(plain(label)) for label in labels.read()]
            if set(names) <= set("xyz"):
                names = [f"{variable.leaf}_{axis}" for axis in names]
    return Field(variable.checked(), axes, [Channel(name=name, unit=variable.unit) for name in names])


def _in_store_letters(axes: dict[str, str]) -> tuple[dict[str, str], str]:
    """A plane such as (z, x) becomes the store's (y, x). Also gives the source's letters for the store's x, y and z."""
    present = sorted(set("".join(axes.values())) & set("xyz"))
    letters = "".join(present + [letter for letter in "xyz" if letter not in present])
    return {name: text.translate(str.maketrans(letters, "xyz")) for name, text in axes.items()}, letters


def _along(container: Container, field: Field, axis: str, letter: str) -> Variable | None:
    """The variable with the positions along one of a field's axes, which the source calls `letter`."""
    if field.variable.dims and axis in field.axes:
        dim = field.variable.dims[field.axes.index(axis)]
        if own := dimensions.coordinate_of(container, field.variable, dim):
            return own
    others = (v for v in container.variables.values() if dimensions.is_coordinate(v) and v.size > 1)
    return next((variable for variable in others if dimensions.letter_of(variable.leaf) == letter), None)


def _positions(coordinate: Variable, field: Field, axis: str) -> np.ndarray:
    """The cells' positions from a list of them or of their edges, or from a mesh of the grid's shape."""
    n = field.length(axis)
    lengths = [length for length in coordinate.shape if length > 1]
    space = [letter for letter in field.axes if letter in "zyx"]
    if len(lengths) <= 1 and coordinate.size in (n, n + 1):
        points = coordinate.checked().read().astype(np.float64).ravel()
        points = points if len(points) == n else (points[1:] + points[:-1]) / 2
    elif coordinate.shape == tuple(map(field.length, space)):
        line = tuple(slice(0, n, 1) if letter == axis else 0 for letter in space)
        opposite = tuple(slice(0, n, 1) if letter == axis else field.length(letter) - 1 for letter in space)
        points, far = (coordinate.checked().read(index).astype(np.float64) for index in (line, opposite))
        if np.abs(points - far).max() > 0.05 * np.ptp(points) / n:
            raise InputError(f"{coordinate} changes along another axis than its own. Check --dims; grids cannot curve.")
    else:
        raise InputError(f"{coordinate} has the shape {coordinate.shape}, but that axis has {n} points. Check --dims.")
    if not ((np.diff(points) > 0).all() or (np.diff(points) < 0).all()):
        raise InputError(f"{coordinate} must rise or fall from each point to the next")
    return points


def _grid(container: Container, fields: Sequence[Field], grid: Grid) -> None:
    """Fills in the coordinates, and checks that all fields share them."""
    for axis in grid.shape:
        letter = grid.letters["xyz".index(axis)]
        first = _along(container, fields[0], axis, letter)
        if first:
            grid.coordinates[axis], grid.unit = _positions(first, fields[0], axis), grid.unit or first.unit
        for field in fields[1:]:
            own = _along(container, field, axis, letter)
            shifted = first and own and own is not first and not np.array_equal(own.read(), first.read())
            if shifted or field.length(axis) != grid.shape[axis]:
                raise InputError(
                    f"{field.variable} and {fields[0].variable.name} lie at different {letter}, as on a staggered "
                    "grid. Interpolate them to the same points, or choose the variables of one grid with --var."
                )


def _numbers(container: Container, field: Field) -> Iterator[tuple[str, Any]]:
    """The file's single numbers: attributes of the groups around a field, and variables of one value."""
    for group, attrs in container.groups.items():
        if field.variable.name.startswith(group) or re.fullmatch(r"param(eter)?s", group.lower()):
            yield from ((key, plain(value)) for key, value in attrs.items())
    yield from ((key, plain(value)) for key, value in field.variable.attrs.items() if key.lower() in ("t", "time"))
    for variable in container.variables.values():
        if variable.size == 1 and variable.numeric and not variable.fault:
            yield variable.leaf, plain(variable.read())


def _per_trajectory(container: Container, field: Field) -> dict[str, list[Parameter]]:
    """Variables with one value for each trajectory."""
    if field.length("n") == 1:
        return {}
    dim = field.variable.dims[field.axes.index("n")] if field.variable.dims else None
    found = {}
    for variable in container.variables.values():
        along = variable.dims == (dim,) if dim else variable.leaf.lower() in naming.PARAMETERS
        if (
            along
            and variable.numeric
            and variable.size == field.length("n")
            and not dimensions.letter_of(variable.leaf)
        ):
            found[naming.parameter_key(variable.leaf)] = variable.checked().read().ravel().tolist()
    return found


def _set_times(contents: Contents, coordinate: Variable) -> None:
    values, unit = coordinate.read(), coordinate.unit
    calendar = str(plain(coordinate.attrs.get("calendar", "standard"))).lower()
    if unit and " since " in unit and calendar in _STANDARD_CALENDARS:
        import xarray as xr

        try:  # files of one series may each count from another date
            dates = xr.Variable("t", values.ravel(), {"units": unit})
            values = xr.coders.CFDatetimeCoder(use_cftime=False).decode(dates).values.reshape(values.shape)
        except (ValueError, OverflowError):
            unit = unit.partition(" since ")[0]  # a date beyond NumPy's range; the steps are right all the same
    if values.dtype.kind in "Mm":
        contents.dated, unit = values.dtype.kind == "M", "s"
        values = (values - np.datetime64(0, "s") if contents.dated else values) / np.timedelta64(1, "s")
    frames, contents.time_unit = contents.frames, unit
    if values.shape == (contents.samples, frames) and contents.samples > 1:
        contents.time = values.astype(np.float64)
    elif values.size == frames or (values.size == frames + 1 and contents.format == "pdebench"):
        contents.time = values.astype(np.float64).ravel()[:frames]
    elif values.size > 1:
        raise InputError(f"{coordinate} has {values.size} times, but the fields have {frames} frame(s). Check --dims.")


def _add_numbers(container: Container, contents: Contents) -> None:
    """Fills in times, spacing and parameters."""
    field, grid = contents.fields[0], contents.grid
    numbers = {k: v for k, v in _numbers(container, field) if type(v) in (int, float) and math.isfinite(v)}
    lowered = {key.lower(): value for key, value in numbers.items()}
    clocks = [v for v in container.variables.values() if dimensions.is_clock(v) and v.size == contents.frames]
    # A dimension that counts steps may have its times in another variable.
    clock = clocks[0] if clocks else _along(container, field, "t", "t")
    borrowed = clock and "t" not in field.axes and clock.path != field.variable.path
    if clock and clock.dtype.kind in "fiuMm" and not contents.independent and not borrowed:
        _set_times(contents, clock)
    if contents.time is None and contents.frames == 1 and (stamp := lowered.get("time", numbers.get("t"))) is not None:
        contents.time = np.array([float(stamp)])
    if contents.frames > 1 and lowered.get("dt", 0) > 0:
        contents.dt = lowered["dt"]
    for axis, letter in zip("xyz", grid.letters, strict=True):
        if axis in grid.shape and lowered.get(f"d{letter}", 0) > 0:
            grid.spacing[axis] = lowered[f"d{letter}"]
    contents.parameters = {
        naming.parameter_key(key): [value]
        for key, value in numbers.items()
        if not _NOT_A_PARAMETER.fullmatch(key) and not dimensions.letter_of(key)
    } | _per_trajectory(container, field)


def interpret(container: Container, dims: str | None, chosen: Picks) -> Contents | None:
    """The file's fields, or None if it has none. `dims` is as `--dims` without commas."""
    variables = dimensions.candidates(container)
    if chosen:
        variables = [v for name in chosen for v in container.variables.values() if name in (v.name, v.leaf)]
    if not variables:
        return None
    axes, letters = _in_store_letters(dimensions.assign(container, variables, dims, bool(chosen)))
    timed = any("t" in text for text in axes.values())
    independent = not timed and any("n" in text for text in axes.values())
    if independent:
        axes = {name: text.replace("n", "t") for name, text in axes.items()}
    largest = max(variables, key=lambda variable: variable.size)
    grid = Grid({a: n for a, n in zip(axes[largest.name], largest.shape, strict=True) if a in "zyx"}, letters=letters)

    contents = Contents(container.path, container.format, [], grid, independent=independent)
    for variable in variables:
        if variable.name in axes:
            field = _field(container, variable, axes[variable.name], grid)
            field.rename(chosen.get(variable.name) or chosen.get(variable.leaf))
            is_constant = "t" not in field.axes and (timed or independent)
            (contents.constants if is_constant else contents.fields).append(field)
    if unused := [variable.name for variable in variables if variable.name not in axes]:
        contents.notes.append(f"Left out {', '.join(unused[:10])}, as not on the grid of {largest.name}.")
    for variable in container.variables.values():
        letter = dimensions.letter_of(variable.leaf)
        out_of_plane = len(grid.shape) == 2 and letter == letters[2] and variable.size >= math.prod(grid.space)
        if out_of_plane and variable.name not in axes and not chosen:
            contents.notes.append(f"Took {variable.name} for a coordinate, and left it out. --var chooses the fields.")
    if letters != "xyz":
        contents.notes.append(f"The source's {letters[1]} and {letters[0]} are the store's y and x.")
    _grid(container, [*contents.fields, *contents.constants], grid)
    _add_numbers(container, contents)
    return contents
