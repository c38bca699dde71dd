"""HDF5 files through h5py. NetCDF-4 files and MATLAB's since version 7.3 are HDF5 too."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers.variable import Attributes, Container, Index, Mapped, Recent, Variable, plain

if TYPE_CHECKING:
    import h5py

SIGNATURE = b"\x89HDF"
#: A chunk may span many frames, and should be decompressed once for all of them.
_CHUNK_CACHE_BYTES = 128 << 20
_CHUNK_CACHE_SLOTS = 100_003
#: NetCDF leaves this in floats that were never written, and names it in no attribute.
_NETCDF_UNWRITTEN = 9.969209968386869e36
_NETCDF_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = ("DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Coordinates", "_Netcdf4Dimid", "_NCProperties")


@contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def _open(path: Path | str, **cache: int) -> "h5py.File":
    import h5py

    # Locking fails on many read-only and parallel file systems, and nothing here writes.
    return h5py.File(path, "r", locking=False, **cache)


def root_names(path: Path) -> list[str]:
    """The names at the root of the file."""
    with _damage_named(path), _open(path) as file:
        return list(file)


@dataclass(frozen=True)
class _Dataset:
    """Values that only the HDF5 library can put together: chunked, compressed or virtual ones."""

    path: Path
    name: str
    #: Set where chunks span several entries of the first axis, so that the file stays open with its chunk cache.
    recent: Recent | None
    reversed_axes: bool

    def __getitem__(self, index: Index) -> np.ndarray:
        importlib.import_module("hdf5plugin")  # registers Blosc, Zstandard, LZ4 and others
        index = index[::-1] if self.reversed_axes else index
        # HDF5 is slow at strides, so it reads whole stretches and NumPy thins them.
        stretch = tuple(cut if isinstance(cut, int) else slice(cut.start, cut.stop) for cut in index)
        thinning = tuple(slice(None, None, cut.step) for cut in index if isinstance(cut, slice))
        with _damage_named(self.path):
            if self.recent:
                values = self.recent.get(self.path, self.name, self._with_cache)[stretch]
            else:
                with _open(self.path) as file:
                    values = file[self.name][stretch]
        values = np.asarray(values)[thinning]
        return values.T if self.reversed_axes else values

    def _with_cache(self) -> "h5py.Dataset":
        return _open(self.path, rdcc_nbytes=_CHUNK_CACHE_BYTES, rdcc_nslots=_CHUNK_CACHE_SLOTS)[self.name]


def _attributes(node: "h5py.HLObject") -> Attributes:
    import h5py

    found = {key: node.attrs[key] for key in node.attrs if key not in _BOOKKEEPING}
    return {key: value for key, value in found.items() if not isinstance(value, h5py.Reference | h5py.Empty)}


def _dimension_names(dataset: "h5py.Dataset") -> tuple[str, ...] | None:
    if dataset.ndim == 1 and dataset.is_scale:
        return (dataset.name.rpartition("/")[2],)
    if "DIMENSION_LIST" not in dataset.attrs and "DIMENSION_LABELS" not in dataset.attrs:
        return None
    names = [axis.label or (axis[0].name.rpartition("/")[2] if len(axis) else "") for axis in dataset.dims]
    return tuple(names) if all(names) else None


def _beside(dataset: "h5py.Dataset", name: str) -> Path | None:
    """Where HDF5 finds a file that a virtual dataset names, in the order in which it looks."""
    own = Path(dataset.file.filename)
    if name == ".":
        return own
    places = [Path(name)] if os.path.isabs(name) else []
    relative = os.path.basename(name) if os.path.isabs(name) else name
    return next((place for place in (*places, own.parent / relative, Path(relative)) if place.is_file()), None)


def _virtual_fault(dataset: "h5py.Dataset", marks_missing: bool) -> str | None:
    covered = 0
    for source in dataset.virtual_sources():
        path = _beside(dataset, source.file_name)
        if path is None:
            return f"takes values from {source.file_name}, which is missing"
        with _damage_named(path), _open(path) as file:
            if source.dset_name not in file:
                return f"takes values from {source.dset_name} in {path}, which has no such dataset"
            part = file[source.dset_name]
            if part.size < source.vspace.get_select_npoints():
                return f"takes more values from {path} than its {source.dset_name} has"
            if not part.is_virtual and (fault := _fault(part, marks_missing)):
                return f"takes values from {path}, whose {source.dset_name} {fault}"
        covered += source.vspace.get_select_npoints()
    if covered < dataset.size and not marks_missing:
        return f"claims the shape {dataset.shape}, but its source files cover only a part of that"
    return None


def _fault(dataset: "h5py.Dataset", marks_missing: bool) -> str | None:
    """Why not all of a dataset's values can be read. HDF5 would give zeros for absent ones, and say nothing."""
    import h5py

    if dataset.is_virtual:
        return _virtual_fault(dataset, marks_missing)
    properties = dataset.id.get_create_plist()
    for position in range(properties.get_nfilters()):
        importlib.import_module("hdf5plugin")
        code, _, _, name = properties.get_filter(position)
        if not h5py.h5z.filter_avail(code):
            return f"is compressed with the HDF5 filter {code} {plain(name)}, which is not installed"
    for name, offset, size in dataset.external or []:
        if not os.path.isfile(name) or os.path.getsize(name) < offset + min(size, dataset.nbytes):
            return f"keeps its values in {name}, which is missing or truncated"
    status = dataset.id.get_space_status()
    partly_marked = marks_missing and status == h5py.h5d.SPACE_STATUS_PART_ALLOCATED
    if dataset.size and status != h5py.h5d.SPACE_STATUS_ALLOCATED and not partly_marked:
        return f"claims the shape {dataset.shape}, but the file lacks its values"
    return None


def _variable(path: Path, name: str, dataset: "h5py.Dataset", recent: Recent, matlab: bool) -> Variable:
    import h5py

    attrs, dims = _attributes(dataset), _dimension_names(dataset)
    numeric = dataset.dtype.kind in "fiub"
    if dims and dataset.dtype.kind == "f" and np.isclose(dataset.fillvalue, _NETCDF_UNWRITTEN):
        attrs.setdefault("_FillValue", dataset.fillvalue)
    # Absent chunks are read as the dataset's own fill value, which need not be the mark that its attributes name.
    mark = attrs.get("_FillValue") if numeric else None
    absent_is_marked = mark is not None and np.array_equal(np.squeeze(mark), dataset.fillvalue, equal_nan=True)
    fault = _fault(dataset, absent_is_marked) if numeric else None
    order = slice(None, None, -1 if matlab else 1)
    shape, chunks = dataset.shape[order], dataset.chunks and dataset.chunks[order]
    offset = dataset.id.get_offset()
    values: Any
    if numeric and offset and not fault and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        values = Mapped(Path(dataset.file.filename), offset, shape, dataset.dtype, matlab)
    else:
        spans_frames = dataset.chunks and dataset.ndim > 2 and max(dataset.chunks[:2]) > 1
        values = _Dataset(path, name, recent if spans_frames else None, matlab)
    return Variable(path, name, shape, dataset.dtype, values, dims, attrs, fortran=matlab, chunks=chunks, fault=fault)


def _walk(path: Path, group: "h5py.Group", prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Every group and dataset, also those behind links to other files, which h5py's own walk passes over."""
    import h5py

    seen.add(group.id)
    for key in group:
        node = group.get(key)
        if node is None:
            link = group.get(key, getlink=True)
            raise InputError(f"{path}: {prefix}{key} links to {getattr(link, 'filename', link.path)}, which is missing")
        if key.startswith("#") or node.id in seen:  # MATLAB keeps the contents of its cells under #refs#
            continue
        yield prefix + key, node
        if isinstance(node, h5py.Group):
            yield from _walk(path, node, f"{prefix}{key}/", seen)


def describe(path: Path, recent: Recent, matlab: bool = False) -> Container:
    """The file's datasets and attributes. With `matlab`, axes are listed in the order that MATLAB shows."""
    import h5py

    with _damage_named(path), _open(path) as file:
        found = Container(path, "mat" if matlab else "hdf5", {}, {"": _attributes(file)})
        for name, node in _walk(path, file, "", set()):
            if isinstance(node, h5py.Group):
                found.groups[name] = _attributes(node)
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                variable = _variable(path, name, node, recent, matlab)
                bare_dimension = str(plain(variable.attrs.get("NAME"))).startswith(_NETCDF_BARE_DIMENSION)
                if not bare_dimension and plain(variable.attrs.get("MATLAB_class")) != "char":
                    found.variables[name] = variable
        if "_NCProperties" in file.attrs:
            found.format = "netcdf"
    return found
