"""Conversion and loading, on random values of the paper's size."""

import os
import shutil
import subprocess
import sys

import h5netcdf
import numpy as np
import zarr

import datastore
import eddyline
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.source import Layout
from datastore.loading.cache import Loader
from tests.bench.measure import benchmark, command, interleaved, ratio, row, seconds
from tests.support import save_cubes


def cubes(folder, frames):
    frame = np.random.default_rng(0).standard_normal((4, 128, 128, 128), np.float32)
    save_cubes(folder, np.broadcast_to(frame, (frames, *frame.shape)))
    os.sync()
    return folder


@benchmark
def conversion(scratch):
    for frames in (20, 200):
        source, megabytes = cubes(scratch / "in", frames), frames * 4 * 128**3 * 4 / 1e6
        taken, peak = command("data", "convert", source, scratch / "s")
        files = sum(path.is_file() for path in (scratch / "s").rglob("*"))
        shutil.rmtree(scratch / "s")
        copy = seconds(lambda: subprocess.run(f"cp -r {scratch}/in {scratch}/copy && sync", shell=True, check=True))
        shutil.rmtree(scratch / "copy")
        detail = f"{copy / taken:.0%} of cp with sync; {4 * frames} files become {files}"
        row(
            f"convert {frames} frames of 128³, whole command",
            megabytes / taken,
            "MB/s",
            500 if frames == 200 else None,
            detail=detail,
        )
        row("  peak memory", peak, "GiB", most=2)


def netcdf(path, frames, side, names="uvwp"):
    """Random values under named dimensions, written a few layers at a time."""
    layers = np.random.default_rng(0).standard_normal((8, side, side), np.float32)
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"time": frames, "z": side, "y": side, "x": side}
        for name, size in file.dimensions.items():
            file.create_variable(name, (name,), data=0.1 * np.arange(len(size)))
        for name in names:
            variable = file.create_variable(name, ("time", "z", "y", "x"), "f4")
            for frame, z in np.ndindex(frames, side // 8):
                variable[frame, 8 * z : 8 * z + 8] = layers
    os.sync()
    return path


#: The same array, chunks, shards and checksums as ours, forced to disk as ours are.
_XARRAY = """
import os, sys, xarray, zarr, datastore
fields = datastore.open(sys.argv[3]).fields
encoding = {"chunks": fields.chunk, "shards": fields.shard_shape, "compressors": [zarr.codecs.Crc32cCodec()]}
stacked = xarray.open_dataset(sys.argv[1]).to_dataarray("channel").transpose("time", ...).to_dataset(name="fields")
stacked.to_zarr(sys.argv[2], mode="w", encoding={"fields": encoding}, consolidated=False)
os.sync()
"""


@benchmark
def general_reader(scratch, side=128, frames=4):
    peaks = []
    for count in (frames, 10 * frames):
        source = netcdf(scratch / "flow.nc", count, side)
        convert = ("data", "convert", source, scratch / "s", "--overwrite")
        peaks.append(command(*convert)[1])
    plain = [sys.executable, "-W", "ignore", "-c", _XARRAY, source, scratch / "plain", scratch / "s"]
    ours, theirs = interleaved(lambda: command(*convert), lambda: subprocess.run(plain, check=True), warm=0)
    ratio(f"convert {count} frames of NetCDF, against xarray's to_zarr", ours, theirs, 2)
    detail = f"{peaks[1]:.2f} GiB against {peaks[0]:.2f}"
    row("  peak memory at ten times the frames", peaks[1] / peaks[0], "×", most=1.15, detail=detail)
    row("data info, whole command", command("data", "info", scratch / "s")[0], "s", most=1)


@benchmark
def large_frame(scratch, side=512):
    for form in ("NetCDF", ".npy cubes"):
        (source := scratch / "in").mkdir()
        if form == "NetCDF":
            netcdf(source / "flow.nc", 1, side)
        else:
            plane = np.random.default_rng(0).standard_normal((side, side), np.float32)
            save_cubes(source, np.broadcast_to(plane, (1, 4, side, side, side)))
        taken, peak = command("data", "convert", source, scratch / "s")
        row(f"one {side}³ frame of 4 channels from {form}: peak", peak, "GiB", most=1, detail=f"in {taken:.1f} s")
        shutil.rmtree(source)
        shutil.rmtree(scratch / "s")


@benchmark
def storing(scratch, side=128):
    """The direct reader earns its place only while it beats zarr with zarrs by half."""
    run = ("n=" + str(side), "frames=10", "spinup=0.1", "dt=0.01")
    command("data", "simulate", "fit", scratch / "plain", *run)
    plain = datastore.open(scratch / "plain")
    layout = Layout.like(plain, "copy", len(plain))
    writer.write(
        Computed("copy", layout, lambda: iter(plain.read())), scratch / "zip", writer.WriteOptions(compress=True)
    )
    compressed = datastore.open(scratch / "zip")
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        array = zarr.open_array(plain.fields.path, mode="r")
    direct, zarrs, unpacked = interleaved(plain.read, lambda: array[:], compressed.read, repeats=7)
    ratio(f"10 frames of {side}³: the direct reader against zarrs", direct, zarrs, 1.5)
    crop = (slice(side // 4, 3 * side // 4),) * 3
    ratio("  a crop of half the side", *interleaved(lambda: plain.read(0, 10, crop), lambda: array[:, :, *crop]))
    sizes = [sum(file.stat().st_size for file in store.fields.path.iterdir()) for store in (compressed, plain)]
    row("  --compress: size", sizes[0] / sizes[1], "×", detail=f"read in {unpacked:.3g} s against {direct:.3g} s")


@benchmark
def point_table(scratch, rows=1_000_000):
    table = scratch / "points.csv"
    np.savetxt(table, np.random.default_rng(0).standard_normal((rows, 2)), "%.7g", ",", header="x,y", comments="")

    def plain():
        values = np.loadtxt(table, np.float32, delimiter=",", skiprows=1)
        zarr.create_array(scratch / "plain", data=values, compressors=[zarr.codecs.Crc32cCodec()], overwrite=True)

    ours, theirs = interleaved(lambda: eddyline.convert(table, scratch / "s", overwrite=True), plain)
    ratio(f"a table of {rows:,} points, against loadtxt and zarr", ours, theirs, 1)


@benchmark
def loading(scratch):
    source = cubes(scratch / "in", 40)
    command("data", "convert", source, scratch / "s")
    store, random = datastore.open(scratch / "s"), np.random.default_rng(0)
    mean, std = store.statistics()
    files = [[source / f"{c}_{t:.3f}.npy" for c in "uvwp"] for t in store.per_frame("time")]

    def plain(start, region):
        window = files[start : start + 10]
        return np.stack([(np.load(frame[c])[region] - mean[c]) / std[c] for frame in window for c in range(4)])

    def compare(what, epochs, side, limit, least, consume=lambda window: window):
        starts = np.concatenate([random.permutation(31) for _ in range(epochs)]).tolist()
        work = [(s, tuple(slice(a, a + side) for a in random.integers(129 - side, size=3))) for s in starts]

        def ours():  # a new loader each time, so that filling the cache is counted
            loader = Loader(store, "all", limit, (mean, std), len(os.sched_getaffinity(0)))
            for start, region in work:
                consume(loader.window(start, 10, region))

        def theirs(crop_first):
            for start, region in work[:31]:
                plain(start, region) if crop_first else plain(start, ...)[:, *region]

        fast, slow, cropped = interleaved(ours, lambda: theirs(False), lambda: side < 128 and theirs(True), repeats=1)
        ratio(what, fast / len(work), slow / 31, least)
        if side < 128:
            ratio("  against a plain loader that crops before it standardises", fast / len(work), cropped / 31)

    compare("128³ windows, 5 epochs in the cache (views)", 5, 128, 4 << 30, 4)
    staging = np.zeros((10, 4, 128, 128, 128), np.float32)
    compare(
        "  each also copied to a staging buffer, as for a GPU", 5, 128, 4 << 30, None, lambda w: np.copyto(staging, w)
    )
    compare("128³ windows, nothing cached", 1, 128, 0, 1)
    compare("64³ crops, 5 epochs in the cache, made contiguous", 5, 64, 4 << 30, 8, np.ascontiguousarray)
    compare("64³ crops, nothing cached", 1, 64, 0, None)

    images = random.integers(256, size=(50_000, 3, 32, 32), dtype=np.uint8)
    layout = Layout(
        "random", "images", len(images), list("rgb"), (32, 32), "uint8", splits={"train": [range(len(images))]}
    )
    writer.write(Computed("images", layout, lambda: iter(images)), scratch / "images")
    loader = Loader(datastore.open(scratch / "images"))
    batches = np.array_split(random.permutation(len(images)), len(images) // 256)
    row(
        "shuffled CIFAR-size batches, first epoch",
        len(images) / seconds(lambda: [len(loader.items(b)) for b in batches]),
        "images/s",
        100_000,
    )
