"""The general reader against xarray's own way from NetCDF to Zarr, and the readers of many small things."""

import os
import shutil

import h5netcdf
import h5py
import numpy as np
import xarray as xr
from zarr.codecs import Crc32cCodec

import datastore
from tests.bench import sources
from tests.bench.measure import benchmark, command, in_process, interleaved, ratio, row
from tests.reference import data


def netcdf(path, frames, side):
    """u, v, w and p, written a frame at a time so that the benchmark's own memory stays small."""
    cube = sources.noise(side, side, side)
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"time": frames, "z": side, "y": side, "x": side}
        file.create_variable("time", ("time",), data=0.01 * np.arange(frames))
        for name in "uvwp":
            variable = file.create_variable(name, ("time", "z", "y", "x"), "f4", fillvalue=np.nan)
            for frame in range(frames):
                variable[frame] = cube + frame
    os.sync()
    return path


def to_zarr(source, target, like):
    """With the chunks, the bytes a shard and the checksums of the store `like`, and synced to the disk as that is."""
    chunks, shards = ((shape[0], *shape[2:]) for shape in (like.chunk, like.shard_shape))
    shards = (shards[0] * like.shape[1], *shards[1:])  # each variable holds one channel
    with xr.open_dataset(source) as dataset:
        encoding = {name: {"chunks": chunks, "shards": shards, "compressors": [Crc32cCodec()]} for name in dataset}
        dataset.to_zarr(target, encoding=encoding, consolidated=False)
    data.sync(target)


def afresh(target, work):
    def run():
        shutil.rmtree(target, ignore_errors=True)
        work()

    return run


@benchmark
def general_reader(scratch, side=128, frames=6):
    ours, theirs, peaks = scratch / "ours", scratch / "theirs", []
    for count in (frames, 10 * frames):
        source = netcdf(scratch / "flow.nc", count, side)
        shutil.rmtree(ours, ignore_errors=True)
        peaks.append(command("data", "convert", source, ours)[1])
    like = datastore.open(ours).fields
    times = interleaved(
        afresh(ours, lambda: in_process("data", "convert", source, ours)),
        afresh(theirs, lambda: to_zarr(source, theirs, like)),
    )
    np.testing.assert_array_equal(datastore.open(ours).read(3, 4)[0, 1], xr.open_zarr(theirs, consolidated=False).v[3])
    ratio(f"NetCDF, {10 * frames} frames of {side}³, against xarray's to_zarr", *times, least=2)
    row(f"  peak memory at {frames} frames", peaks[0], "GiB")
    row(f"  peak memory at {10 * frames} frames", peaks[1], "GiB", most=round(1.15 * peaks[0], 3))
    row("data info, whole command", command("data", "info", ours)[0], "s", most=1)


@benchmark
def large_frame(scratch, side=512):
    """The axes are the reverse of the store's, so each slab takes something from every part of the file."""
    plane = sources.noise(side, side, 3)
    with h5py.File(scratch / "frame.h5", "w") as file:
        velocity = file.create_dataset("velocity", (side, side, side, 3), "f4")
        for x in range(side):
            velocity[x] = plane + x
    taken, peak = command("data", "convert", scratch / "frame.h5", scratch / "s", "--dims", "x,y,z,c")
    row(f"one frame of {side}³ as (x, y, z, c), peak memory", peak, "GiB", most=1, detail=f"{taken:.1f} s")


@benchmark
def small_items(scratch, scale=10):
    for write in (sources.table, sources.pictures):
        (source := scratch / write.__name__).mkdir()
        read, target = write(source, scale), scratch / "s"
        times = interleaved(
            afresh(target, lambda source=source, target=target: in_process("data", "convert", source, target)),
            afresh(target, lambda read=read, target=target: data.to_zarr(read(), target)),
            repeats=5,
        )
        ratio(f"{write.__name__}, {len(read()):,} items, against the plain form", *times, least=1)
