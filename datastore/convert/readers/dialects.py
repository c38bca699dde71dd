"""Solvers and data sets whose files need no options: The Well, PDEBench, fluidsim and channelflow."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import naming, quantities
from datastore.convert.readers.contents import Contents, Field, Grid
from datastore.convert.readers.interpretation import Picks, interpret
from datastore.convert.readers.variable import Container, Variable, listed, plain
from datastore.format.metadata import Channel


def _well_field(variable: Variable, order: int, grid: Grid, stored: str, labels: list[str]) -> Field:
    """A field of `order` 0, 1 or 2. `stored` has the grid's axes in the file's order, and `labels` the file's names."""
    varies = (("n", "sample_varying"), ("t", "time_varying"))
    leading = "".join(letter for letter, key in varies if plain(variable.attrs[key]))
    space = stored
    if len(variable.shape) != len(leading) + len(stored) + order:
        space = "".join(itertools.compress(stored, listed(variable.attrs["dim_varying"])))
    field = Field(variable, leading + space + "c" * order, [])
    fits = len(field.axes) == len(variable.shape) and all(field.length(a) in (1, grid.shape[a]) for a in space)
    if not fits or variable.shape[len(variable.shape) - order :] != (len(stored),) * order:
        raise InputError(f"{variable} has the shape {variable.shape}, which does not fit its attributes and the grid")
    for component in itertools.product(range(len(stored)), repeat=order):
        suffix = "".join(labels[index] for index in component)
        channel = Channel(
            name=f"{variable.leaf}_{suffix}" if order else variable.leaf,
            role=("scalar", quantities.vector_role(variable.leaf), "tensor")[order],
            group=variable.leaf if order else None,
            axis="".join(stored[index] for index in component),
        )
        field.channels.append(channel)
    return field


def _well_boundaries(container: Container, grid: Grid, axes: dict[str, str]) -> None:
    """An end takes a condition's type only where its mask is true, and is open otherwise."""
    kinds = {axis: ["open", "open"] for axis in grid.shape}
    for group, attrs in container.groups.items():
        if group.startswith("boundary_conditions/"):
            kind, mask = plain(attrs["bc_type"]).lower(), container.require(f"{group}/mask").read()
            for position, label in enumerate(listed(attrs["associated_dims"])):
                for end in (0, -1):
                    face = mask.take(end, position)
                    if face.all() if kind == "wall" else face.any():
                        kinds[axes[label]][end] = kind
    grid.periodic = {axis: ends == ["periodic", "periodic"] for axis, ends in kinds.items()}
    grid.walls = {axis: (ends[0] == "wall", ends[1] == "wall") for axis, ends in kinds.items()}


def _well_contents(container: Container, chosen: Picks) -> Contents | None:
    labels = listed(container.groups["dimensions"]["spatial_dims"])
    if len(labels) not in (2, 3):
        raise InputError(f"{container.path} has the axes {labels}, and a store needs two or three")
    stored = "xyz"[: len(labels)]
    stored = "".join(labels) if sorted(labels) == list(stored) else stored
    axes = dict(zip(labels, stored, strict=True))
    grid = Grid({})
    for label, axis in axes.items():
        points = np.atleast_2d(container.require(f"dimensions/{label}").read().astype(np.float64))
        if not np.allclose(points, points[0]):
            raise InputError(f"{container.path}: {label} differs between trajectories, and a store has one grid")
        grid.shape[axis], grid.coordinates[axis] = points.shape[-1], points[0]
    _well_boundaries(container, grid, axes)

    contents = Contents(container.path, "the-well", [], grid, ordered=True)
    for order in range(3):
        for name in listed(container.groups[f"t{order}_fields"]["field_names"]):
            if name in chosen or not chosen:
                field = _well_field(container.require(f"t{order}_fields/{name}"), order, grid, stored, labels)
                field.rename(chosen.get(name))
                (contents.fields if "t" in field.axes else contents.constants).append(field)
    if not contents.fields:
        return None
    contents.time = container.require("dimensions/time").read().astype(np.float64)
    for name in listed(container.groups["scalars"]["field_names"]):
        scalar = container.require(f"scalars/{name}")
        if plain(scalar.attrs["time_varying"]):
            contents.notes.append(f"Left out the scalar {name}, which changes with time.")
        else:
            contents.parameters[naming.parameter_key(name)] = scalar.read().ravel().tolist()
    if labels != list(stored):
        contents.notes.append(f"The source's {', '.join(labels)} are the store's {', '.join(stored)}.")
    if (kind := plain(container.attrs.get("grid_type", "cartesian"))) != "cartesian":
        contents.notes.append(f"The grid is {kind}, but derivatives will take its axes as Cartesian.")
    return contents


def _well(container: Container, chosen: Picks) -> Contents | None:
    try:
        return _well_contents(container, chosen)
    except KeyError as error:
        raise InputError(f"{container.path} is laid out as in The Well, but lacks {error}") from error


def _pdebench(container: Container, chosen: Picks) -> Contents | None:
    container.format = "pdebench"
    space = "".join(axis for axis in "xyz" if f"{axis}-coordinate" in container.variables)
    if len(space) < 2:
        raise InputError(f"{container.path} has one space axis, and a store needs two or three")
    contents = interpret(container, "nt" + space, chosen)
    if contents and "periodic" in container.path.name.lower():
        contents.grid.periodic = dict.fromkeys(space, True)
    return contents


def _fluidsim(container: Container, chosen: Picks) -> Contents | None:
    container.format = "fluidsim"
    container.variables = {name: v for name, v in container.variables.items() if name.startswith("state_phys/")}
    rank = max((len(variable.shape) for variable in container.variables.values()), default=0)
    contents = interpret(container, "".join(listed(container.attrs.get("axes", list("zyx"[-rank:])))), chosen)
    if contents is None:
        return None
    grid, box = contents.grid, container.groups.get("info_simul/params/oper", {})
    grid.periodic = dict.fromkeys(grid.shape, True)
    grid.spacing = {axis: plain(box.get(f"L{axis}", 2 * math.pi)) / n for axis, n in grid.shape.items()}
    if not box and not grid.coordinates:
        contents.notes.append("The files give no box, so it is taken as 2π along each axis. --spacing sets it.")
    viscosity = plain(container.groups.get("info_simul/params", {}).get("nu_2"))
    contents.parameters = {"viscosity": [viscosity]} if viscosity else {}
    return contents


def _channelflow(container: Container, chosen: Picks) -> Contents | None:
    container.format = "channelflow"
    contents = interpret(container, None, chosen)
    if contents:
        contents.grid.periodic = {"z": True, "y": False, "x": True}
        contents.grid.walls = {"y": (True, True)}
        contents.parameters = {}  # its attributes only repeat the grid
    return contents


def recognise(container: Container) -> Callable[[Container, Picks], Contents | None] | None:
    """The reader for a file that one of these wrote, or None."""
    if {"t0_fields", "dimensions"} <= container.groups.keys():
        return _well
    if {"density", "Vx", "x-coordinate"} <= container.variables.keys():
        return _pdebench
    if "state_phys" in container.groups:
        return _fluidsim
    return _channelflow if "channelflow_version" in container.attrs else None
