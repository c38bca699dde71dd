"""What can be seen of a file without reading much of it."""

import os
from functools import cached_property
from pathlib import Path

from datastore.convert.readers import hdf5

#: A folder that holds one of these is a Zarr array or group, and counts as one file.
ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
_HEAD_BYTES = 4096


class File:
    """A file that may hold data. Each look at its content is taken once, and only if a reader asks for it."""

    def __init__(self, location: str | Path) -> None:
        self.location = os.fspath(location)
        # A source may be a million files, so these are plain strings; a Path costs as much as decoding a picture.
        above, slash, self.name = self.location.rpartition(os.sep)
        self.parent = above or slash
        stem, dot, ending = self.name.rpartition(".")
        self.stem, self.suffix = (stem, dot + ending.lower()) if stem else (self.name, "")

    @cached_property
    def path(self) -> Path:
        return Path(self.location)

    @cached_property
    def is_zarr(self) -> bool:
        return os.path.isdir(self.location)

    @cached_property
    def head(self) -> bytes:
        """The first few thousand bytes."""
        if self.is_zarr:
            return b""
        with open(self.location, "rb") as file:
            return file.read(_HEAD_BYTES)

    @cached_property
    def datasets(self) -> list[str]:
        """The names at the root of an HDF5 file. One that is named so, but does not open, is an error."""
        if self.head.startswith(hdf5.SIGNATURE) or self.suffix in (".h5", ".hdf5"):
            return hdf5.root_names(self.path)
        return []
