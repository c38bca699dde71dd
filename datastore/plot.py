"""A first look at a store."""

import numpy as np
from matplotlib.figure import Figure

from datastore.common.errors import InputError
from datastore.format.store import Store

_POINTS, _IMAGES = 20_000, 64


def tile(images: np.ndarray, columns: int = 8) -> np.ndarray:
    """(n, channel, y, x) -> one (y, x, channel) picture, filled row by row."""
    columns = min(columns, len(images))
    padded = np.pad(images, [(0, -len(images) % columns), (0, 0), (0, 0), (0, 0)])
    rows = padded.reshape(-1, columns, *images.shape[1:]).transpose(0, 3, 1, 4, 2)
    return rows.reshape(-1, columns * images.shape[3], images.shape[1])


def literal(text: str) -> str:
    """A user's text, which matplotlib would otherwise read as mathematics between dollar signs."""
    return text.replace("$", r"\$")


def draw(store: Store, frame: int | None = None) -> Figure:
    if frame is not None and frame >= len(store):
        raise InputError(f"--frame {frame}: {store.path} has {len(store)} frames")
    if store.kind not in ("points", "images"):
        return _fields(store, len(store) // 2 if frame is None else frame)
    figure = Figure((6, 6), layout="constrained")
    axes = figure.subplots()
    axes.set_title(literal(store.path.resolve().name))
    if store.kind == "images":
        picture = tile(store.read(frame or 0, min(len(store), (frame or 0) + _IMAGES)))
        axes.imshow(picture if picture.shape[2] == 3 else picture[..., 0], cmap="gray")
        axes.set_axis_off()
    elif len(store.channels) == 1:
        axes.hist(store.read()[:, 0], 50)
    else:
        points = store.read()[:: -(-len(store) // _POINTS)]
        axes.scatter(points[:, 0], points[:, 1], s=8)
        axes.set(xlabel=literal(store.channels[0]), ylabel=literal(store.channels[1]))
    return figure


def _fields(store: Store, frame: int) -> Figure:
    import torch

    from datastore.physics.spectral import energy_spectrum

    values = store.read(frame, frame + 1)[0]
    # Show the two longest axes; a cutout may be a single plane in any orientation.
    cut = int(np.argmin(store.space)) if len(store.space) == 3 else None
    names = [name for axis, name in enumerate("zyx"[3 - len(store.space) :]) if axis != cut]
    figure = Figure((3.3 * (len(values) + 1), 3.1), layout="constrained")
    *panels, last = figure.subplots(1, len(values) + 1)
    for axes, name, field in zip(panels, store.channels, values, strict=True):
        plane = field if cut is None else field.take(field.shape[cut] // 2, cut)
        limit = np.abs(plane).max() or 1
        figure.colorbar(axes.imshow(plane, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower"), ax=axes, shrink=0.8)
        axes.set(title=f"{name}, frame {frame}", ylabel=names[0], xlabel=names[1])
    chosen = [i for i, role in enumerate(store.roles) if role == "vector"] or [0]
    long = [axis for axis, n in enumerate(store.space) if n > 1]
    if long:
        field = values[chosen].reshape(len(chosen), *(store.space[axis] for axis in long))
        k, energy = energy_spectrum(
            torch.from_numpy(field), [store.spacing[a] for a in long], [store.periodic[a] for a in long]
        )
        shown = energy > energy.max() * 1e-12 if len(energy) else slice(None)
        last.loglog(k[shown], energy[shown])
    last.set(title="spectrum", xlabel="k", ylabel="E(k)")
    last.tick_params(which="minor", labelbottom=False)
    return figure
