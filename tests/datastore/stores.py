"""Stores made straight from arrays, with every kind of description."""

import numpy as np

import datastore
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.source import Layout
from datastore.format.metadata import Channel, Trajectory


def store_of(path, values, layout=None, constants=None, **options):
    """Writes (frame, channel, *space). Without a layout it is a time series, or points if it has no space."""
    if layout is None:
        kind = {0: "points", 2: "runs", 3: "cubes"}[values.ndim - 2]
        layout = Layout("test", kind, len(values), list("uvwp"[: values.shape[1]]), values.shape[2:])
        layout.masked = True
        layout.time = None if kind == "points" else 0.5 * np.arange(len(values))
    origin = Computed("a test", layout, lambda: iter(values), constants=constants)
    writer.write(origin, path, writer.WriteOptions(**options))
    return datastore.open(path)


def channel_flow(space=(4, 7, 6), lengths=(5, 5)):
    """(values, layout, constants) of two runs between walls, on a stretched and falling y, with missing values."""
    random, dims = np.random.default_rng(0), len(space)
    names = [*"uvw"[:dims], "T"]
    values = random.standard_normal((sum(lengths), len(names), *space)).astype("f4")
    values[:, -1] += 300
    values[1, :, ..., 2:4, 1] = np.nan
    layout = Layout("test", "cubes" if dims == 3 else "runs", len(values), names, space, masked=True)
    layout.coordinates = [0.5 * np.arange(space[0]), np.cos(np.linspace(0, np.pi, space[-2])), 3 + np.arange(space[-1])]
    layout.coordinates = layout.coordinates[-dims:]
    layout.spacing = [0.5, 2 / (space[-2] - 1), 1.0][-dims:]
    layout.periods = [space[0], None, space[-1]][-dims:]
    layout.walls = [(False, False), (True, True), (False, False)][-dims:]
    layout.described = {"T": Channel(name="T", unit="K")}
    layout.constants = [Channel(name="heating", unit="W")]
    layout.time, layout.dt = np.concatenate([2 + 0.25 * np.arange(n) for n in lengths]), 0.25
    layout.length_unit, layout.time_unit = "m", "s"
    layout.trajectories = [
        Trajectory(start=0, stop=lengths[0], parameters={"name": "slow", "re": 100}),
        Trajectory(start=lengths[0], stop=sum(lengths), parameters={"name": "fast", "re": 200}),
    ]
    return values, layout, random.standard_normal((2, 1, *space)).astype("f4")
