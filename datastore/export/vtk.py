"""VTK's XML files: a rectilinear grid (.vtr) for each frame, and for each trajectory a collection (.pvd) with times."""

from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np

from datastore.format.metadata import Axis, Channel, grouped
from datastore.format.store import Store

_TYPES = {"float32": "Float32", "float64": "Float64"}
_LENGTH_BYTES = 8


def write(store: Store, folder: Path) -> None:
    """Writes `flow.pvd`, or `trajectory-N.pvd` for each of several, with the frames in a subfolder of that name."""
    time = store.per_frame("time")
    described = [*store.meta.channels, *store.meta.constants]
    for number, frames in enumerate(store.trajectories):
        name = "flow" if len(store.trajectories) == 1 else f"trajectory-{number}"
        (folder / name).mkdir()
        constants, entries = store.constants(number), []
        for frame in frames:
            file, when = f"{name}/frame-{frame:06d}.vtr", float(frame if time is None else time[frame])
            arrays = _point_arrays(described, [*store.read(frame, frame + 1)[0], *constants], store.meta.axes)
            _write_grid(folder / file, store.meta.axes, arrays, when)
            entries.append(f'<DataSet timestep="{when!r}" file="{file}"/>')
        lines = ['<VTKFile type="Collection" version="1.0">', "<Collection>", *entries, "</Collection>", "</VTKFile>"]
        (folder / f"{name}.pvd").write_text("\n".join(lines) + "\n")


def _point_arrays(channels: list[Channel], fields: list[np.ndarray], axes: list[Axis]) -> dict[str, np.ndarray]:
    """Each field as (*space, component), along rising axes. A vector with a component along every axis is one array."""
    falling = tuple(index for index, axis in enumerate(axes) if axis.points[-1] < axis.points[0])
    fields = [np.flip(field, falling) for field in fields]
    arrays = {}
    merged: set[int] = set()
    for group, parts in (grouped(channels, "vector") | grouped(channels, "axial")).items():
        if {axis.name for axis in axes} <= parts.keys() and all(channel.name != group for channel in channels):
            components = [fields[parts[name]] if name in parts else np.zeros_like(fields[0]) for name in "xyz"]
            arrays[group] = np.stack(components, -1)
            merged.update(parts.values())
    return arrays | {channels[i].name: field[..., None] for i, field in enumerate(fields) if i not in merged}


def _write_grid(path: Path, axes: list[Axis], arrays: dict[str, np.ndarray], time: float) -> None:
    points = {name: np.zeros(1) for name in "xyz"} | {axis.name: np.sort(axis.points) for axis in axes}
    extent = " ".join(f"0 {len(along) - 1}" for along in points.values())
    blocks: list[np.ndarray] = []

    def declare(name: str, values: np.ndarray) -> str:
        offset = sum(_LENGTH_BYTES + block.nbytes for block in blocks)
        blocks.append(values)
        return (
            f'<DataArray type="{_TYPES[values.dtype.name]}" Name={quoteattr(name)} format="appended" offset="{offset}" '
            f'NumberOfComponents="{values.shape[-1]}" NumberOfTuples="{values[..., 0].size}"/>'
        )

    lines = [
        '<VTKFile type="RectilinearGrid" version="1.0" byte_order="LittleEndian" header_type="UInt64">',
        f'<RectilinearGrid WholeExtent="{extent}">',
        f"<FieldData>{declare('TimeValue', np.array([[time]]))}</FieldData>",
        f'<Piece Extent="{extent}">',
        "<PointData>",
        *(declare(name, values) for name, values in arrays.items()),
        "</PointData>",
        "<Coordinates>",
        *(declare(name, along[:, None]) for name, along in points.items()),
        "</Coordinates>",
        "</Piece>",
        "</RectilinearGrid>",
        '<AppendedData encoding="raw">_',
    ]
    with path.open("xb") as file:
        file.write("\n".join(lines).encode())
        for block in blocks:
            file.write(block.nbytes.to_bytes(_LENGTH_BYTES, "little"))
            file.write(np.ascontiguousarray(block, block.dtype.newbyteorder("<")).data)
        file.write(b"\n</AppendedData>\n</VTKFile>\n")
