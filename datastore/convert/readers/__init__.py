"""The readers, which turn a user's files into the frames of a conversion.

To add a format, take the first of these that fits:

- A solver's layout within HDF5, NetCDF, Zarr, .npz or .mat is a function in `dialects.py`, which says what the
  variables and their axes are. `recognise` there chooses it.
- Another kind of file that holds named arrays is a function in `containers.py`. `claims` and `describe` there choose
  it, and the general reader (`arrays.py`) does the rest.
- Anything else is a module here with `claims(file) -> bool` and `scan(files, options) -> Source`, and a line in
  `FORMATS` in `survey.py`. `datastore/convert/source.py` defines `Source`, and `cifar.py` is a short example.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from datastore.common.atomic_io import value_digest
from datastore.common.errors import InputError
from datastore.convert.readers import archive, survey
from datastore.convert.readers.file import File
from datastore.convert.selection import Options, Selection


class _Found(NamedTuple):
    listing: survey.Listing
    #: None if `files` are archives.
    format: survey.Format | None
    files: list[File]


class Files:
    """Files, folders and tar archives, to be converted with `options`."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self.inputs, self.options = list(paths), options
        self.names = [str(path.resolve()) for path in paths]
        self._latest: _Found | None = None
        self._fingerprint: str | None = None

    def _recognised(self, listing: survey.Listing) -> _Found:
        form, files = survey.recognise(list(map(File, listing)), self.options)
        if not files:
            raise survey.no_data(self.inputs, self.options)
        return _Found(listing, form, files)

    def _look(self) -> _Found:
        """The files that are there now. They are opened again only if one has changed."""
        listing = survey.listing(self.inputs)
        if self._latest is None or self._latest.listing != listing:
            self._latest, self._fingerprint = self._recognised(listing), None
        return self._latest

    def fingerprint(self) -> str:
        """Changes with any file's name, size or time of change, and with any option."""
        found, folder = self._look(), cache(lambda parent: Path(parent).resolve().name)
        if self._fingerprint is None:
            stats = [(folder(file.parent), file.name, *found.listing[file.location]) for file in found.files]
            self._fingerprint = value_digest([sorted(stats), self.options.identity()])
        return self._fingerprint

    def packed(self) -> bool:
        """Whether the data is inside archives."""
        return (self._latest or self._look()).format is None

    def open(self, scratch: Path) -> Selection:
        """Reads the metadata of the files that the last fingerprint covered. Archives are unpacked under `scratch`."""
        found = self._latest or self._look()
        if found.format is None:
            folders = [archive.unpack(file.path, scratch / str(i) / file.name) for i, file in enumerate(found.files)]
            found = self._recognised(survey.listing(folders))
        if found.format is None:
            raise InputError(f"{found.files[0].name} is an archive inside an archive; unpack the outer one first")
        source = found.format.scan(found.files, self.options)
        if self.options.names and not set(source.layout.channels) <= set(self.options.names):
            raise InputError(f"--names is for arrays and tables, and the source is {found.format.name}")
        if ignored := sorted(found.listing.keys() - {file.location for file in found.files}):
            names = ", ".join(map(os.path.basename, ignored[:3])) + (", ..." if len(ignored) > 3 else "")
            source.layout.notes.append(f"Ignored {len(ignored)} other file(s): {names}")
        return Selection(source, self.options)
