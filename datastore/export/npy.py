"""One .npy file per channel and frame, named as FlowRefiner names them, in the source's own axis order."""

from pathlib import Path
from typing import Any

import numpy as np

from datastore.export.names import Names
from datastore.format.store import Store


def write(store: Store, folder: Path, style: str | None) -> None:
    """Writes `u_5.020.npy` ("fit") or `img_u_dns0.npy` ("tgv") and so on into `folder`.

    Trajectories whose times overlap, or that have constant fields, get a subfolder each.
    """
    style = style or ("tgv" if store.meta.provenance.format == "flowrefiner-tgv" else "fit")
    endings = _endings(store, style)
    prefix = "img_" if style == "tgv" else ""
    names = Names(["coordinates"])
    channels = [names.take(name) for name in store.channels]
    constants = [names.take(field.name) for field in store.meta.constants]
    apart = len(store.trajectories) > 1 and (len(set(endings)) < len(endings) or bool(constants))
    axes = np.argsort(store.meta.transposition or range(len(store.space)))

    def save(file: Path, field: np.ndarray) -> None:
        with file.open("xb") as opened:
            np.save(opened, np.ascontiguousarray(field.transpose(axes)))

    for number, frames in enumerate(store.trajectories):
        place = folder / f"trajectory-{number}" if apart else folder
        place.mkdir(exist_ok=True)
        for frame in frames:
            for name, field in zip(channels, store.read(frame, frame + 1)[0], strict=True):
                save(place / f"{prefix}{name}_{endings[frame]}.npy", field)
        for name, field in zip(constants, store.constants(number), strict=True):
            save(place / f"{name}.npy", field)
    if any(axis.coordinates for axis in store.meta.axes):
        points: dict[str, Any] = {axis.name: axis.points for axis in store.meta.axes}
        np.savez(folder / "coordinates.npz", **points)


def _endings(store: Store, style: str) -> list[str]:
    """What follows the channel in each frame's file name: its time, or its step number."""
    time = store.arrays["time"].read(0, len(store))
    step = store.dt or 1
    if style == "tgv":
        per_number = store.meta.parameters.get("time_per_number")
        numbers = time / per_number if per_number else (time - time[0]) / step
        return [f"dns{round(number)}" for number in numbers]
    most = max(9, 4 - int(np.log10(step)))  # enough for a thousandth of a step, however short that is
    exact = (d for d in range(3, most) if np.allclose(time, time.round(d), rtol=0, atol=min(1e-10, step / 1000)))
    decimals = next(exact, most)
    return [f"{value:.{decimals}f}" for value in time]
