"""Finds which variables of a file are fields, and what each of their axes is: from names, or from `--dims`."""

import math
import re
from collections.abc import Sequence

from datastore.common.errors import InputError
from datastore.convert.readers import naming
from datastore.convert.readers.contents import DROPPED
from datastore.convert.readers.variable import Container, Variable, plain

_SPACE = re.compile(r"(?:n|dim_?)?([xyz])(?:[_-]?(?:[ctfuvwmhs]|coor|coord|coordinates?|dim|grid|mm|[acf]{3}))?")
_WORDS = {
    "t": "t nt time times t-coordinate valid_time time_counter frame frames step steps timestep snapshot",
    "n": "n sample samples run runs trajectory trajectories traj member case realization realisation batch ensemble",
    "c": "c component components comp channel channels variable variables var field fields",
    "x": "lon longitude",
    "y": "lat latitude",
    "z": "depth level lev height altitude",
}
_LETTERS = {word: letter for letter, words in _WORDS.items() for word in words.split()}


class AxesUnknown(InputError):
    """A file does not say which axis is which, and the user has not either."""


def letter_of(name: str) -> str | None:
    """The axis that a dimension or a coordinate of this name stands for: n, t, z, y, x or c."""
    if name == "T":  # a temperature
        return None
    match = _SPACE.fullmatch(name.lower())
    return match[1] if match else _LETTERS.get(name.lower())


def coordinate_of(container: Container, variable: Variable, dim: str) -> Variable | None:
    """The variable that holds the positions or labels along one of `variable`'s named dimensions."""
    group = variable.name.removesuffix(variable.leaf)
    return container.variables.get(group + dim) or container.variables.get(dim)


def _named_letter(container: Container, variable: Variable, dim: str, length: int) -> str | None:
    coordinate = coordinate_of(container, variable, dim)
    stated = str(plain(coordinate.attrs.get("axis", ""))).lower() if coordinate else ""
    letter = stated if stated in ("t", "z", "y", "x") else letter_of(dim.lower())
    if dim.lower() in naming.PARAMETERS:
        return "n"
    return DROPPED if length == 1 and letter in (None, "z") else letter


def _could_be_field(variable: Variable) -> bool:
    return variable.dtype.kind in "fiubc" and sum(n > 1 for n in variable.shape) >= 2


def is_coordinate(variable: Variable) -> bool:
    """Whether a variable holds positions or times. A `height` or a `depth` on a grid is a field like any other."""
    letter = letter_of(variable.leaf)
    if not _could_be_field(variable):
        return letter in ("t", "z", "y", "x") and variable.dtype.kind in "fiuMm"
    along = {letter_of(dim.lower()) for dim in variable.dims or ()}
    if letter == "t":  # times for each trajectory; on a grid, weather models' `t` is a temperature
        return is_clock(variable) and len(variable.shape) == 2 and not along & {"z", "y", "x"}
    is_mesh = len(variable.shape) <= 3 and "t" not in along and (letter in along or along <= {None})
    return is_mesh and bool(_SPACE.fullmatch(variable.leaf.lower()))


def is_clock(variable: Variable) -> bool:
    """Whether a variable is named as times are, rather than as a count of steps."""
    return variable.leaf == "t" or variable.leaf.lower() in ("time", "times")


def candidates(container: Container) -> list[Variable]:
    """The variables that may be fields: arrays of numbers with at least two axes, other than coordinates."""
    return [v for v in container.variables.values() if _could_be_field(v) and not is_coordinate(v)]


def _by_names(container: Container, variables: Sequence[Variable], dims: str | None) -> dict[str, str]:
    """The axes of those variables that lie on the largest one's grid."""
    largest = max(variables, key=lambda variable: variable.size)
    given: dict[str, str] = {}
    if dims:
        given = dict(zip(largest.dims or (), _fitting(largest, dims), strict=True))
    found: dict[str, str] = {}
    for variable in variables:
        named = zip(variable.dims or (), variable.shape, strict=False)
        letters = [given.get(dim) or _named_letter(container, variable, dim, n) or "?" for dim, n in named]
        axes = "".join(letters)
        distinct = all(axes.count(letter) <= 1 for letter in "ntzyxc")
        if "?" not in axes and distinct and len(set(axes) & set("zyx")) >= 2:
            found[variable.name] = axes
    if largest.name not in found:
        raise AxesUnknown(f"{largest} has the dimensions {largest.dims}, which do not tell its axes")
    space = set(found[largest.name]) & set("zyx")
    return {name: axes for name, axes in found.items() if set(axes) & set("zyx") == space}


def _fitting(variable: Variable, dims: str) -> str:
    for axes in (dims, dims.replace("c", "")):
        if len(axes) == len(variable.shape):
            return axes
    raise InputError(f"--dims {','.join(dims)} names {len(dims)} axes, but {variable} has the shape {variable.shape}")


def _by_position(variables: Sequence[Variable], dims: str) -> dict[str, str]:
    """The axes of those variables that lie on the largest one's grid. A constant field lacks t, and may lack n."""
    largest = max(variables, key=lambda variable: variable.size)
    lengths = dict(zip(_fitting(largest, dims), largest.shape, strict=True))
    forms = ["".join(d for d in dims if d not in absent) for absent in ("", "c", "tc", "t", "ntc", "nt")]
    found = {}
    for variable in variables:
        for axes in forms:
            pairs = zip(axes, variable.shape, strict=False)
            if len(axes) == len(variable.shape) and all(letter == "c" or lengths[letter] == n for letter, n in pairs):
                found[variable.name] = axes
                break
    return found


def assign(container: Container, variables: Sequence[Variable], dims: str | None, chosen: bool) -> dict[str, str]:
    """The axes of each variable that is a field, by its name. If the variables were `chosen`, all must be fields."""
    largest = max(variables, key=lambda variable: variable.size)
    if largest.dims:
        found = _by_names(container, variables, dims)
    elif dims:
        found = _by_position(variables, dims)
    else:
        raise AxesUnknown(f"{largest} has the shape {largest.shape}, and the file does not say which axis is which")
    one_field = math.prod(n for letter, n in zip(found[largest.name], largest.shape, strict=True) if letter != "c")
    for variable in variables:
        # One of about the fields' size is surely meant as a field, perhaps on a staggered grid.
        if variable.name not in found and (chosen or variable.size > 0.75 * one_field):
            raise InputError(
                f"{variable} of {variable.dims or variable.shape} is not on the grid of {largest.name}, "
                f"{largest.dims or largest.shape}. Choose the variables of one grid with --var."
            )
    return found


def likely(container: Container, one_of_many: bool) -> str:
    """The likeliest `--dims` for a file without names, to be shown to the user and never applied unasked."""
    shape = max(candidates(container), key=lambda variable: variable.size).shape
    axes = ["?"] * len(shape)
    for variable in container.variables.values():
        letter = letter_of(variable.leaf)
        if letter in ("t", "z", "y", "x") and letter not in axes and shape.count(variable.size) == 1:
            axes[shape.index(variable.size)] = letter
    if container.format == "mat" and axes == ["?", "?", "?", "t"]:
        return "nxyt"  # as the FNO papers have it
    few = [axis for axis in (-1, 1, 0) if shape[axis] <= 4 and axes[axis] == "?"]
    if few and len(shape) > 2:
        axes[few[0]] = "c"
    rest = len(shape) - axes.count("c")
    if one_of_many and "t" not in axes and rest <= 3:
        wanted = "zyx"[-rest:]
    else:
        wanted = {2: "yx", 3: "tyx", 4: "tzyx"}.get(rest, "ntzyx")
    unused = iter(letter for letter in wanted if letter not in axes)
    return "".join([next(unused, "?") if letter == "?" else letter for letter in axes])
