"""A first look at a store."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from datastore.common import ownership
from datastore.common.errors import InputError
from datastore.format.metadata import Axis
from datastore.format.store import Store

_POINTS, _IMAGES = 20_000, 64
_COLUMNS = 5
#: Of a larger frame, only the plane that is shown is read.
_WHOLE_FRAME_BYTES = 256 << 20
#: A shorter axis has no spectrum worth drawing.
_SHORTEST_SPECTRUM = 6
#: Below this share of its peak, a spectrum is float32's rounding.
_NOISE_FLOOR = 1e-12


def save(store: Store, out: Path | None = None, frame: int | None = None) -> Path:
    """Draws a store into a .png, .svg or .pdf, and returns its path. By default that is a free name after the store."""
    out = out or ownership.free_name(Path(store.path.resolve().stem + ".png"))
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out {out}: name a .png, .svg or .pdf file")
    with ownership.writing(out, [store.path]) as scratch:
        draw(store, frame).savefig(scratch, dpi=110)
    return out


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
    """Slices and spectra of one frame (by default the middle one), a grid of images, or a scatter of points."""
    if frame is not None and not 0 <= frame < len(store):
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
    # Show the two longest axes; a cutout may be a single plane in any orientation.
    grid, plane = store.meta.axes, [slice(None)] * len(store.space)
    if len(grid) == 3:
        cut = int(np.argmin(store.space))
        plane[cut] = slice(grid[cut].size // 2, grid[cut].size // 2 + 1)
    rows, columns = (axis for axis, part in zip(grid, plane, strict=True) if part == slice(None))
    count = len(store.channels) + 1
    across, down = min(count, _COLUMNS), -(-count // _COLUMNS)
    figure = Figure((3.6 * across, 3.1 * down), layout="constrained")
    *panels, last = (figure.add_subplot(down, across, number + 1) for number in range(count))
    shown = store.read(frame, frame + 1, plane)[0]
    for panel, channel, field in zip(panels, store.meta.channels, shown, strict=True):
        _slice(panel, field.reshape(rows.size, columns.size), rows, columns)
        panel.set_title(f"{_label(channel.name, channel.unit)}, frame {frame}")
    values = shown if store.fields.frame_bytes > _WHOLE_FRAME_BYTES else store.read(frame, frame + 1)[0]
    group, components = next(iter(store.meta.groups("vector").items()), (store.channels[0], {"": 0}))
    spectra = _spectra(values[list(components.values())], grid)
    for name, (k, energy) in spectra.items():
        above = energy > _NOISE_FLOOR * energy.max()
        last.loglog(k[above], energy[above], label=name)
    if spectra:
        last.set(title=f"spectrum of {literal(group)}", xlabel="k", ylabel="E(k)")
        last.tick_params(which="minor", labelbottom=False)
        last.legend()
    else:
        last.text(0.5, 0.5, "No spectrum: nothing varies\nalong a whole, homogeneous line", ha="center", va="center")
        last.set_axis_off()
    return figure


def _label(name: str, unit: str | None) -> str:
    return literal(f"{name} [{unit}]" if unit else name)


def _slice(panel: Axes, field: np.ndarray, rows: Axis, columns: Axis) -> None:
    """Draws (row, column) at its coordinates. A field of both signs has white at zero. Missing values are grey."""
    known = field[~np.isnan(field)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    colours = "viridis"
    if low < 0 < high or low == high == 0:
        colours, high = "RdBu_r", max(-low, high) or 1
        low = -high
    mesh = panel.pcolormesh(_edges(columns), _edges(rows), field, cmap=colours, vmin=low, vmax=high, rasterized=True)
    panel.figure.colorbar(mesh, ax=panel, shrink=0.8)
    panel.set(xlabel=_label(columns.name, columns.unit), ylabel=_label(rows.name, rows.unit), facecolor="0.6")
    if 1 / 4 <= rows.size * rows.spacing / (columns.size * columns.spacing) <= 4:  # or it would be a sliver
        panel.set_aspect("equal")


def _edges(axis: Axis) -> np.ndarray:
    """The borders of the cells around an axis's points."""
    if axis.size == 1:
        return axis.points + np.array([-0.5, 0.5]) * axis.spacing
    padded = np.pad(axis.points, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _spectra(field: np.ndarray, grid: list[Axis]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Labelled (k, E(k)) of (component, *space): by shells in a periodic cube, else along each homogeneous axis."""
    import torch

    from datastore.physics.spectral import energy_spectrum, spectrum_axes

    long = [size >= _SHORTEST_SPECTRUM for size in field.shape[1:]]
    periodic = [axis.periodic and is_long for axis, is_long in zip(grid, long, strict=True)]
    plain = [is_long and not (axis.stretched or any(axis.walls)) for axis, is_long in zip(grid, long, strict=True)]
    spacing, found = [axis.spacing for axis in grid], {}
    cube = len(set(field.shape[1:])) == 1 and np.allclose(spacing, spacing[0], rtol=1e-3, atol=0)
    if cube and all(periodic) and not np.isnan(field).any():
        found["by shells"] = energy_spectrum(torch.from_numpy(field), spacing, periodic)
    else:
        for index in spectrum_axes(periodic, plain):
            lines = np.moveaxis(field, 1 + index, -1).reshape(len(field), -1, grid[index].size)
            whole = torch.from_numpy(lines[:, ~np.isnan(lines).any((0, 2))])
            if whole.numel():
                along = energy_spectrum(whole, [1, spacing[index]], [False, periodic[index]], axes=[1])
                found[f"along {grid[index].name}"] = along
    return {name: (k.numpy(), energy.numpy()) for name, (k, energy) in found.items() if energy.any()}
