"""A store in the formats that other tools open: .npy files, NetCDF and VTK."""

import os
from pathlib import Path
from typing import Literal, get_args

from datastore.common.atomic_io import replacing
from datastore.common.errors import InputError
from datastore.export import netcdf, npy, vtk
from datastore.format.store import Store

Format = Literal["npy", "netcdf", "vtk"]


def export(store: Store, out: Path, format: Format = "npy", style: str | None = None) -> int:
    """Writes a new NetCDF file, or a new folder of .npy or VTK files, whole or not at all. Returns the number of files.

    `style` is "fit" or "tgv", for FlowRefiner's two ways to name .npy files.
    """
    if format not in get_args(Format):
        raise InputError(f"--format {format}: choose from {', '.join(get_args(Format))}")
    if style and format != "npy":
        raise InputError(f"--layout names .npy files, so it does not go with --format {format}")
    if format == "netcdf":
        if os.path.lexists(out):
            raise InputError(f"{out} exists. Choose a new name, such as flow.nc.")
        with replacing(out) as scratch:
            netcdf.write(store, scratch)
        return 1
    if store.kind in ("images", "points") or (format == "npy" and "time" not in store.arrays):
        raise InputError(f"{store.path} holds {store.kind}, which have no {format} layout. Use --format netcdf.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    with replacing(out.resolve()) as scratch:
        scratch.mkdir()
        if format == "npy":
            npy.write(store, scratch, style)
        else:
            vtk.write(store, scratch)
        return sum(path.is_file() for path in scratch.rglob("*"))
