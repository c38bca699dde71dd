"""One NetCDF-4 file with a variable per channel, written a shard at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from datastore.export.names import Names
from datastore.format.metadata import Channel
from datastore.format.store import Store


def write(store: Store, path: Path) -> None:
    """A channel is (time, *space), or (trajectory, time, *space) where several trajectories share their times.

    Otherwise it is (frame, *space), and `time`, `frame_trajectory` and `label` say what each frame is.
    """
    import h5netcdf

    meta = store.meta
    space = tuple(axis.name for axis in meta.axes)
    names = Names([*space, "time", "trajectory", "frame", "frame_trajectory", "label"])
    with h5netcdf.File(path, "w") as file:
        file.attrs["source"] = f"Eddyline store of {meta.kind} ({meta.provenance.format})"
        if meta.classes:
            file.attrs["classes"] = meta.classes
        for axis in meta.axes:
            file.dimensions[axis.name] = axis.size
            _variable(file, axis.name, axis.name, axis.points, axis.unit).attrs["axis"] = axis.name.upper()
        leading, labels = _frame_axes(file, store)
        channels = [_field(file, names.take(c.name), c, leading + space, store.fields.dtype) for c in meta.channels]
        runs = ("trajectory",) if len(store.trajectories) > 1 else ()
        constants = [_field(file, names.take(c.name), c, runs + space, np.dtype("f4")) for c in meta.constants]
        labels += _parameters(file, store, names)
        if labels:
            file.attrs["coordinates"] = " ".join(labels)
        for number, frames in enumerate(store.trajectories):
            run = (number,) if runs else ()
            for variable, field in zip(constants, store.constants(number), strict=True):
                variable[(*run, ...)] = field
            _copy(store, frames, channels, run if len(leading) == 2 else None)


def _copy(store: Store, frames: range, variables: list[Any], run: tuple[int, ...] | None) -> None:
    """Copies one trajectory. `run` is its index if the variables have an axis for that."""
    fields = store.fields
    per_shard = fields.shard_shape[0]
    for shard in range(frames.start // per_shard * fields.slabs, -(-frames.stop // per_shard) * fields.slabs):
        held, _, *region = fields.box(shard)
        start, stop = max(held.start, frames.start), min(held.stop, frames.stop)
        place = (slice(start, stop),) if run is None else (*run, slice(start - frames.start, stop - frames.start))
        for variable, values in zip(variables, store.read(start, stop, region).swapaxes(0, 1), strict=True):
            variable[(*place, *region)] = values


def _frame_axes(file: Any, store: Store) -> tuple[tuple[str, ...], list[str]]:
    """Adds the dimensions that come before space. Returns them, and the variables that label them."""
    time, runs = store.per_frame("time"), store.trajectories
    if len(runs) > 1:
        file.dimensions["trajectory"] = len(runs)
        _variable(file, "trajectory", "trajectory", np.arange(len(runs)))
    if time is not None and all(np.array_equal(time[run.start : run.stop], time[: runs[0].stop]) for run in runs):
        file.dimensions["time"] = len(runs[0])
        _variable(file, "time", "time", time[: runs[0].stop], store.meta.time_unit).attrs["axis"] = "T"
        return (("trajectory", "time") if len(runs) > 1 else ("time",)), []
    file.dimensions["frame"] = len(store)
    per_frame = {"time": time, "frame_trajectory": store.per_frame("trajectory"), "label": store.per_frame("label")}
    present = {name: values for name, values in per_frame.items() if values is not None}
    for name, values in present.items():
        _variable(file, name, "frame", values, store.meta.time_unit if name == "time" else None)
    return ("frame",), list(present)


def _parameters(file: Any, store: Store, names: Names) -> list[str]:
    """Adds each parameter as a variable along `trajectory`, or as an attribute if there is only one trajectory."""
    import h5py

    runs, added = store.meta.trajectories, []
    for key in dict.fromkeys(key for run in runs for key in run.parameters):
        given = [run.parameters.get(key) for run in runs]
        if any(isinstance(value, str) for value in given):
            values = np.array(["" if value is None else str(value) for value in given], h5py.string_dtype())
        else:
            values = np.array(given, np.float64)
        if len(runs) == 1:
            file.attrs[Names(file.attrs).take(key)] = values[0]
        else:
            added.append(names.take(key))
            _variable(file, added[-1], "trajectory", values)
    return added


def _variable(file: Any, name: str, dimension: str, values: np.ndarray, unit: str | None = None) -> Any:
    variable = file.create_variable(name, (dimension,), values.dtype, data=values)
    if unit:
        variable.attrs["units"] = unit
    return variable


def _field(file: Any, name: str, channel: Channel, dimensions: tuple[str, ...], dtype: np.dtype) -> Any:
    variable = file.create_variable(name, dimensions, dtype, fillvalue=np.nan if dtype.kind == "f" else None)
    described = {"long_name": channel.name, "units": channel.unit, "role": channel.role}
    described |= {"group": channel.group, "direction": channel.axis}
    variable.attrs.update({key: value for key, value in described.items() if value})
    return variable
