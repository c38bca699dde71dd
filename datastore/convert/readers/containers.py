"""Opens any file of arrays with its format's library: HDF5, NetCDF, Zarr, .npy, .npz and .mat."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import hdf5
from datastore.convert.readers.file import File
from datastore.convert.readers.variable import Container, Index, Mapped, Recent, Variable

if TYPE_CHECKING:
    import xarray as xr

SUFFIXES = (".h5", ".hdf5", ".nc", ".nc4", ".npy", ".npz", ".mat")
#: A zip member's local header: 26 bytes, then the lengths of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")
_MATLAB_TYPES = {"double": "f8", "single": "f4", "logical": "?"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_DAMAGE = (ValueError, TypeError, OverflowError, EOFError, SyntaxError, IndexError, KeyError, OSError, RuntimeError)


@contextmanager
def _damage_named(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or not {kind}: {error}") from error


@dataclass(frozen=True)
class Loaded:
    """Values that their format gives only whole. They are kept while their file is being read."""

    path: Path
    name: str
    load: Callable[[Path, str], np.ndarray]
    recent: Recent

    def __getitem__(self, index: Index) -> np.ndarray:
        return self.recent.get(self.path, self.name, lambda: self.load(self.path, self.name))[index]


def _npy_variable(path: Path, name: str, stream: IO[bytes], start: int, length: int) -> Variable:
    """The array whose .npy form takes `length` bytes of the file from `start`. Nothing is ever unpickled."""
    version = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if not dtype.hasobject and stream.tell() + math.prod(shape) * dtype.itemsize > length:
        raise ValueError(f"it claims the shape {shape}, but has only {length:,} bytes")
    values = Mapped(path, start + stream.tell(), shape, dtype, fortran)
    return Variable(path, name, shape, dtype, values, fortran=fortran)


def npy(path: Path) -> Variable:
    """The array of a .npy file."""
    with _damage_named(path, "a .npy array of numbers"), path.open("rb") as stream:
        variable = _npy_variable(path, path.stem, stream, 0, path.stat().st_size)
        if variable.dtype.hasobject:
            raise ValueError("it holds Python objects")
    return variable


def _load_npz(path: Path, name: str) -> np.ndarray:
    with _damage_named(path, "a .npz file"), np.load(path) as archive:
        return archive[name]


def _npz(path: Path, recent: Recent) -> Container:
    variables = {}
    with _damage_named(path, "a .npz file"), path.open("rb") as file, zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            with archive.open(member) as stream:
                variables[name] = _npy_variable(path, name, stream, start, member.file_size)
            if member.compress_type != zipfile.ZIP_STORED:
                variables[name].values = Loaded(path, name, _load_npz, recent)
    return Container(path, "npz", variables)


@contextmanager
def _matlab_file(path: Path) -> Iterator[Any]:
    from scipy.io import matlab

    with _damage_named(path, "a .mat file"):
        try:
            yield matlab
        except matlab.MatReadError as error:
            raise ValueError(error) from error


def _load_mat(path: Path, name: str) -> np.ndarray:
    with _matlab_file(path) as matlab:
        return matlab.loadmat(path, variable_names=[name], appendmat=False)[name]


def _mat(path: Path, recent: Recent) -> Container:
    with _matlab_file(path) as matlab:
        listing = matlab.whosmat(path, appendmat=False)
    variables = {}
    for name, shape, kind in listing:
        values, dtype = Loaded(path, name, _load_mat, recent), np.dtype(_MATLAB_TYPES.get(kind, "O"))
        variables[name] = Variable(path, name, shape, dtype, values, fortran=True)
    return Container(path, "mat", variables)


def from_xarray(dataset: "xr.Dataset", path: Path, form: str) -> Container:
    """A dataset's variables and coordinates, which stay lazy if they are."""
    variables = {}
    for key, array in dataset.variables.items():
        name, dims = str(key), tuple(map(str, array.dims))
        variables[name] = Variable(path, name, array.shape, array.dtype, array, dims, dict(array.attrs))
    return Container(path, form, variables, {"": dict(dataset.attrs)})


@contextmanager
def _classic_netcdf(path: Path) -> Iterator["xr.Dataset"]:
    import xarray as xr

    with _damage_named(path, "a NetCDF file"), xr.open_dataset(path, engine="scipy", decode_cf=False) as dataset:
        yield dataset


@dataclass(frozen=True)
class _ClassicNetcdfValues:
    """Opens the file for each read, since its library maps it and the pages would add up."""

    path: Path
    name: str

    def __getitem__(self, index: Index) -> np.ndarray:
        with _classic_netcdf(self.path) as dataset:
            return dataset.variables[self.name][index].values


def _netcdf3(file: File) -> Container:
    if file.head.startswith(b"CDF\x05"):
        raise InputError(f"{file.path} is in NetCDF's CDF-5 form. Rewrite it first: nccopy -k netCDF-4 IN OUT")
    with _classic_netcdf(file.path) as dataset:
        found = from_xarray(dataset, file.path, "netcdf")
    for variable in found.variables.values():
        variable.values = _ClassicNetcdfValues(file.path, variable.name)
    return found


@dataclass(frozen=True)
class _ZarrValues:
    path: Path
    array: Any

    def __getitem__(self, index: Index) -> np.ndarray:
        with _damage_named(self.path, "a Zarr store"):
            return np.asarray(self.array[index])


def _zarr(path: Path) -> Container:
    import xarray as xr
    import zarr

    with _damage_named(path, "a Zarr store"):
        root = zarr.open(path, mode="r")
        bare = isinstance(root, zarr.Array)
        members = [(path.stem, root)] if isinstance(root, zarr.Array) else sorted(root.members(max_depth=None))
        arrays = {name: node for name, node in members if isinstance(node, zarr.Array)}
        found = Container(path, "zarr", {}, {"": dict(root.attrs)}, bare)
        for name, array in arrays.items():
            dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
            variable = Variable(path, name, array.shape, array.dtype, _ZarrValues(path, array), chunks=array.chunks)
            variable.dims, variable.attrs = tuple(dims) if dims else None, dict(array.attrs)  # type: ignore[arg-type]
            found.variables[name] = variable
        if not bare and all(variable.dims or not variable.shape for variable in found.variables.values()):
            # xarray has its own ways to record a fill value in each version of Zarr.
            for key, decoded in xr.open_zarr(path, decode_cf=False, chunks=None, consolidated=False).variables.items():
                attrs = found.variables[str(key)].attrs = dict(decoded.attrs)
                # In Zarr 2, xarray takes the value of unwritten chunks, by default 0, to mean a missing value.
                if root.metadata.zarr_format == 2 and "scale_factor" not in attrs and attrs.get("_FillValue") == 0:
                    del attrs["_FillValue"]
    return found


def claims(file: File) -> bool:
    """Whether the file is in one of these formats, by its first bytes, or says so by its name."""
    signatures = (hdf5.SIGNATURE, b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x93NUMPY", b"MATLAB ")
    return file.suffix in SUFFIXES or file.is_zarr or file.head.startswith(signatures)


def describe(path: Path, recent: Recent) -> Container:
    """What a file holds. Only its metadata is read."""
    file = File(path)
    if file.is_zarr:
        return _zarr(path)
    if file.head.startswith(b"CDF"):
        return _netcdf3(file)
    if file.head.startswith(b"MATLAB 7.3"):
        return hdf5.describe(path, recent, matlab=True)
    if file.head.startswith(hdf5.SIGNATURE):
        return hdf5.describe(path, recent)
    if file.head.startswith(b"MATLAB") or file.suffix == ".mat":
        return _mat(path, recent)
    if file.head.startswith(b"\x93NUMPY") or file.suffix == ".npy":
        return Container(path, "npy", {path.stem: npy(path)}, bare=True)
    return _npz(path, recent) if file.suffix == ".npz" else hdf5.describe(path, recent)
