"""Writes a store of cubes back to FlowRefiner's .npy layouts."""

from pathlib import Path

import numpy as np

from datastore.common.atomic_io import replacing
from datastore.common.errors import InputError
from datastore.convert.readers.cubes import file_name
from datastore.format.store import Store


def export(store: Store, folder: Path, style: str | None = None) -> int:
    """One file per channel and frame, in the source's own axis order. Returns the number of files."""
    time = store.per_frame("time")
    if store.kind != "cubes" or time is None:
        raise InputError(f"{store.path} holds {store.kind}; only cubes have a .npy layout")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    style = style or ("tgv" if store.attrs["provenance"]["format"] == "flowrefiner-tgv" else "fit")
    decimals = next((d for d in range(3, 9) if np.allclose(time, time.round(d), rtol=0, atol=1e-10)), 9)
    if style == "tgv":
        step = store.attrs["parameters"].get("time_per_number")
        time = time / step if step else (time - time[0]) / (store.dt or 1)
    axes = np.argsort(store.attrs["transposition"] or range(3))
    with replacing(folder.resolve()) as scratch:
        scratch.mkdir()
        for frame, number in enumerate(time):
            for channel, cube in zip(store.channels, store.read(frame, frame + 1)[0], strict=True):
                with (scratch / file_name(style, channel, number, decimals)).open("xb") as file:
                    np.save(file, np.ascontiguousarray(cube.transpose(axes)))
    return len(store) * len(store.channels)
