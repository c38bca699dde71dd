"""The general reader: fields in HDF5, NetCDF, Zarr, .npy, .npz and .mat files."""

import dataclasses
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from datastore.common.errors import InputError
from datastore.convert.readers import containers, dialects, dimensions, naming
from datastore.convert.readers.contents import Contents
from datastore.convert.readers.fields import Fields
from datastore.convert.readers.file import File
from datastore.convert.readers.interpretation import interpret, picks
from datastore.convert.readers.variable import Container, Recent, Variable
from datastore.convert.selection import Options
from datastore.convert.source import Source

#: `u_0001` or `velocity/12`, but not `u10` or `u_1`.
_NUMBERED = re.compile(r"(?P<name>[^/]*[A-Za-z])(?:/|[_.-]?(?=\d{3}))(?P<number>\d+(?:\.\d+)?)")
_USUAL_VARIABLES = ("u", "v", "w", "p", "T", "rho", "velocity", "pressure", "temperature", "density", "vorticity")


def _rename_bare(container: Container, name: str) -> None:
    (variable,) = container.variables.values()
    variable.name, container.variables = name, {name: variable}


def _name_bare_arrays(found: Sequence[Container], options: Options) -> list[str]:
    """Names each array after its file, unless the files' names tell runs apart rather than variables. Gives notes."""
    bare = [container for container in found if container.bare]
    by_folder: dict[Path, set[str]] = defaultdict(set)
    for container in bare:
        folder = Path(os.path.abspath(container.path)).parent
        name = folder.name if folder.name in _USUAL_VARIABLES else naming.variable_name(container.path)
        _rename_bare(container, name)
        if dimensions.candidates(container):
            by_folder[folder.parent if name == folder.name else folder].add(name)
    fields = [container for container in bare if dimensions.candidates(container)]
    names = sorted(set().union(*by_folder.values()))
    if len(names) < 2 or options.var or not options.dims:
        return []
    shapes = {variable.shape for container in fields for variable in container.variables.values()}
    with_components = "c" in options.dims and all(len(shape) == len(options.dims) for shape in shapes)
    one_to_a_folder = all(len(some) == 1 for some in by_folder.values())
    unfamiliar = not set(names) & set(_USUAL_VARIABLES)
    if one_to_a_folder or (with_components and unfamiliar) or len(options.names or ()) == 1:
        for container in fields:
            _rename_bare(container, naming.UNNAMED)
        return []
    return [f"Took {', '.join(names[:5])} as channels. If they are runs of one quantity, name it with --names."]


def _share_coordinates(found: Sequence[Container]) -> None:
    """Coordinates in a file of their own, such as grid.h5 or x.npy, serve the other files of their folder."""
    spare: dict[Path, dict[str, Variable]] = defaultdict(dict)
    for container in found:
        if not dimensions.candidates(container):
            spare[container.path.parent] |= {v.leaf: v for v in container.variables.values() if v.size > 1}
    for container in found:
        coordinates = {name: v for name, v in spare[container.path.parent].items() if dimensions.is_coordinate(v)}
        container.variables |= {name: v for name, v in coordinates.items() if name not in container.variables}


def _parts(container: Container) -> list[Container]:
    """A file with a group for each frame or run, or with numbered datasets, as a folder of files would be."""

    def place(name: str) -> tuple[str, str]:
        """The part that a variable belongs to, and its name there."""
        variable = container.variables[name]
        lengths = zip(variable.dims or (), variable.shape, strict=False)
        is_series = any(dimensions.letter_of(dim) == "t" and n > 1 for dim, n in lengths)  # as u850 and u500 are
        if not is_series and (match := _NUMBERED.fullmatch(name)):
            return match["number"], match["name"]
        group, _, inner = name.partition("/")
        return (group, inner) if inner else ("", name)

    fields = [place(variable.name) for variable in dimensions.candidates(container)]
    names = [name for _, name in fields]
    if dialects.recognise(container) or len(set(names)) == len(names):
        return [container]
    parts = {part: Container(container.path / part, container.format, {}) for part, _ in fields if part}
    common = {name: variable for name, variable in container.variables.items() if place(name)[0] not in parts}
    outside = ", ".join(name for part, name in fields if not part)
    for part, each in parts.items():
        each.notes = [f"Left out {outside}, as outside the file's groups and numbered datasets."] if outside else []
        each.variables = {name: v for name, v in common.items() if dimensions.is_coordinate(v) or v.size == 1}
        each.groups[""] = container.attrs | container.groups.get(part, {})
    for name, variable in container.variables.items():
        part, inner = place(name)
        if part in parts:
            parts[part].variables[inner] = dataclasses.replace(variable, name=inner, label=name)
    return list(parts.values())


def describe(files: Sequence[Path]) -> list[Container]:
    """What each file holds."""
    recent = Recent()
    return [part for path in files for part in _parts(containers.describe(path, recent))]


def from_containers(found: Sequence[Container], options: Options) -> Source:
    """The fields of files or of arrays in memory, as one source."""
    if options.axes:
        raise InputError("--axes is for FlowRefiner's cubes. Name all the axes of other arrays, as in --dims t,x,y,z.")
    notes = _name_bare_arrays(found, options)
    _share_coordinates(found)
    chosen, dims = picks(options.var), "".join(options.dims or ()) or None
    known = dict.fromkeys(name for each in found for v in each.variables.values() for name in (v.name, v.leaf))
    for name in chosen.keys() - known.keys():
        raise InputError(f"--var {name}: the source has no such variable. It has {', '.join(list(known)[:20])}.")
    space = "".join(axis for axis in options.dims or () if axis in "zyx")
    files: list[Contents] = []
    for container in found:
        dialect = None if dims else dialects.recognise(container)
        ranks = {len(variable.shape) for variable in dimensions.candidates(container)}
        # Among several files, one with only the space axes holds a single frame, or a constant field.
        axes = space if space and len(found) > 1 and ranks == {len(space)} else dims
        contents = dialect(container, chosen) if dialect else interpret(container, axes, chosen)
        if contents:
            contents.notes += container.notes
            files.append(contents)
    if not files:
        raise InputError(
            f"no data in {found[0].path}: no array of numbers in it has two axes or more. {hint([found[0].path])}"
        )
    files[0].notes += notes
    return Fields(files, options)


def hint(files: Sequence[Path]) -> str:
    """A sentence that leads to `data inspect`."""
    place = os.path.commonpath([os.path.abspath(path) for path in files])
    return f"`eddyline data inspect {shlex.quote(place)}` lists what it holds, and the command that would fit."


def scan(files: list[File], options: Options) -> Source:
    paths = [file.path for file in files]
    found = describe(paths)
    try:
        return from_containers(found, options)
    except dimensions.AxesUnknown as error:
        raise dimensions.AxesUnknown(f"{error}. Name them with --dims, as in --dims t,x,y,z,c. {hint(paths)}") from None
