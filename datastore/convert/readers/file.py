"""What can be seen of a file without reading much of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import h5py

from datastore.common.errors import InputError


@contextmanager
def hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        # Locking fails on many read-only and parallel file systems, and nothing here writes.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error


def stored(file: h5py.File, name: str) -> h5py.Dataset:
    """A numeric dataset whose values were all written. HDF5 would read absent ones as zeros."""
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "fiu":
        raise InputError(f"{file.filename}: {name} is not an array of numbers")
    if dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise InputError(f"{file.filename}: {name} claims the shape {dataset.shape}, but the file lacks its values")
    return dataset


class File:
    def __init__(self, path: Path) -> None:
        self.path, self.suffix = path, path.suffix.lower()

    @cached_property
    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(512)

    @cached_property
    def datasets(self) -> list[str]:
        """The names at the root of an HDF5 file. One that is named so, but does not open, is an error."""
        if not self.head.startswith(b"\x89HDF") and self.suffix not in (".h5", ".hdf5"):
            return []
        with hdf5(self.path) as file:
            return list(file)

    def explain(self) -> None:
        """Says why a file of a known kind was not claimed by any reader."""
        if self.head.startswith(b"\x93NUMPY"):
            raise InputError(f"{self.path}: name cubes by channel and time, as u_5.020.npy or img_u_dns0.npy")
        if self.datasets:
            raise InputError(f"{self.path} is neither a JHTDB cutout nor a RealPDE run; it holds {self.datasets[:6]}")
