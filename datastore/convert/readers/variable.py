"""The named arrays of a file, whatever its format: their description, and their decoded values."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from datastore.common.errors import InputError

#: One entry for every axis. A slice has its start, stop and step filled in.
Index = tuple[int | slice, ...]
Attributes = dict[str, Any]

#: One read spans at most about this much of a file, which bounds the memory that it takes.
PIECE_BYTES = 8 << 20
#: The attributes by which the CF conventions mark missing values, and all by which they change stored ones.
_MISSING_MARKS = ("_FillValue", "missing_value")
_PACKING = (*_MISSING_MARKS, "scale_factor", "add_offset", "_Unsigned")


class Values(Protocol):
    """Stored values, such as an array or a handle on a file. It can be pickled."""

    def __getitem__(self, index: Any, /) -> Any: ...


def plain(value: Any) -> Any:
    """An attribute as Python's own types: bytes become text, and an array of one value becomes that value."""
    if isinstance(value, np.ndarray | list | tuple):
        items = [plain(item) for item in np.ravel(np.asarray(value, object))]
        return items[0] if len(items) == 1 else items
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def listed(value: Any) -> list[Any]:
    """An attribute that may hold one value or several, as a list."""
    value = plain(value)
    return value if isinstance(value, list) else [value]


@dataclass
class Variable:
    """One array of a file. Nothing is read until it is asked for."""

    #: The file, for messages.
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: Values
    #: The names of the axes, where the file has them.
    dims: tuple[str, ...] | None = None
    attrs: Attributes = field(default_factory=dict)
    #: Whether the first axis varies fastest in the file, as Fortran and MATLAB have it.
    fortran: bool = False
    #: The shape of the blocks that are decompressed whole, if there are any.
    chunks: tuple[int, ...] | None = None
    #: Why the values cannot be trusted, if that is known. It is an error only once they are wanted.
    fault: str | None = None
    #: Its name in the file, where `name` has been changed.
    label: str | None = None

    def __str__(self) -> str:
        return f"{self.path}: {self.label or self.name}"

    @property
    def leaf(self) -> str:
        """The name without the groups that hold it."""
        return self.name.rpartition("/")[2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "fiub"

    @property
    def marks_missing(self) -> bool:
        """Whether the file declares a mark for missing values. Those are read as NaN."""
        return any(key in self.attrs for key in _MISSING_MARKS)

    @property
    def unit(self) -> str | None:
        unit = plain(self.attrs.get("units", self.attrs.get("unit")))
        return unit if isinstance(unit, str) and unit else None

    def checked(self) -> "Variable":
        """Itself, if it holds real numbers that were all written."""
        if not self.numeric:
            raise InputError(f"{self} holds {self.dtype}, not real numbers")
        if self.fault:
            raise InputError(f"{self} {self.fault}")
        return self

    def read(self, index: Index | None = None) -> np.ndarray:
        """The values at `index`, or all of them, unpacked and with NaN for those marked as missing."""
        if index is None:
            index = tuple(slice(0, n, 1) for n in self.shape)
        stored = np.asarray(self.values[index])
        if stored.dtype.kind == "c":
            raise InputError(f"{self} holds complex numbers. Save its real and imaginary parts as two variables.")
        packing = {key: np.squeeze(self.attrs[key])[()] for key in _PACKING if key in self.attrs}
        if all(key in _MISSING_MARKS and np.all(mark != mark) for key, mark in packing.items()):
            return stored  # nothing is packed, and any mark is NaN already
        import xarray as xr

        if stored.dtype.kind == "f":  # -999.9 in float64 equals no value in float32
            packing |= {key: np.asarray(packing[key], stored.dtype)[()] for key in _MISSING_MARKS if key in packing}
        axes = [f"axis_{axis}" for axis in range(stored.ndim)]
        try:
            return xr.conventions.decode_cf_variable(self.name, xr.Variable(axes, stored, packing)).values
        except (ValueError, TypeError) as error:
            raise InputError(f"{self} cannot be unpacked with {packing}: {error}") from error

    def equals(self, other: "Variable") -> bool:
        """Whether the two have the same shape and values, and the same ones missing."""
        pieces = self.pieces(tuple(slice(0, n, 1) for n in self.shape))
        return self.shape == other.shape and all(
            np.array_equal(self.read(piece), other.read(piece), equal_nan=True) for piece in pieces
        )

    def pieces(self, index: Index) -> Iterator[Index]:
        """Cuts `index` into parts that each span a bounded stretch of the file, and split no chunk."""
        order = list(range(len(self.shape)))
        return self._pieces(index, order[::-1] if self.fortran else order)

    def _pieces(self, index: Index, axes: list[int]) -> Iterator[Index]:
        if not axes:
            yield index
            return
        axis, inner = axes[0], axes[1:]
        cut = index[axis]
        if isinstance(cut, int):
            yield from self._pieces(index, inner)
            return
        layer_bytes = self.dtype.itemsize * math.prod(self.shape[other] for other in inner)
        unit = self.chunks[axis] if self.chunks else 1
        layers = unit * max(1, PIECE_BYTES // (unit * layer_bytes))
        start = cut.start
        while start < cut.stop:
            stop = min(cut.stop, (start // layers + 1) * layers)
            piece = (*index[:axis], slice(start, stop, cut.step), *index[axis + 1 :])
            yield from self._pieces(piece, inner) if layer_bytes > PIECE_BYTES else [piece]
            start += cut.step * len(range(start, stop, cut.step))


@dataclass
class Container:
    """A file of named arrays. Names within groups are joined by slashes."""

    path: Path
    format: str
    variables: dict[str, Variable]
    #: The attributes of each group. Those of the file itself are under "".
    groups: dict[str, Attributes] = field(default_factory=dict)
    #: True for one array that has no name of its own, as in a .npy file.
    bare: bool = False
    #: What the user should know about how it was read.
    notes: list[str] = field(default_factory=list)

    @property
    def attrs(self) -> Attributes:
        return self.groups.get("", {})

    def require(self, name: str) -> Variable:
        """The variable `name`, which must hold numbers."""
        if name not in self.variables:
            raise InputError(f"{self.path} has no variable {name}; it has {', '.join(list(self.variables)[:20])}")
        return self.variables[name].checked()


class Recent:
    """Keeps what is costly to open, such as a compressed array, for as long as some thread is reading its file."""

    def __init__(self) -> None:
        self._shared: weakref.WeakValueDictionary[tuple[Path, str], Any] = weakref.WeakValueDictionary()
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recent, ()

    def get(self, path: Path, name: str, load: Callable[[], Any]) -> Any:
        """The array `name` of the file. It takes the place of the last one of that name that this thread asked for."""
        held = vars(self._thread)
        with suppress(KeyError):
            held[name] = self._shared[path, name]
            return held[name]
        held.pop(name, None)
        held[name] = self._shared[path, name] = load()
        return held[name]


@dataclass(frozen=True)
class Mapped:
    """Values that lie uncompressed in a file. Each read maps it anew, so no thread waits and no page stays resident."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False

    def __getitem__(self, index: Index) -> np.ndarray:
        try:
            return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F" if self.fortran else "C")[index]
        except (ValueError, OSError) as error:
            raise InputError(f"{self.path} is truncated or damaged: {error}") from error
