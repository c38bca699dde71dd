"""Conversion and loading, on random values of the paper's size."""

import os
import shutil
import subprocess

import numpy as np
import zarr

import datastore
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
    # A thread each: the loader runs one read on each core.
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "threading.max_workers": 1}):
        array = zarr.open_array(plain.fields.path, mode="r")
    direct, zarrs, unpacked = interleaved(plain.read, lambda: array[:], compressed.read, repeats=7)
    ratio(f"10 frames of {side}³: the direct reader against zarrs", direct, zarrs, 1.5)
    crop = (slice(side // 4, 3 * side // 4),) * 3
    ratio("  a crop of half the side", *interleaved(lambda: plain.read(0, 10, crop), lambda: array[:, :, *crop]))
    sizes = [sum(file.stat().st_size for file in store.fields.path.iterdir()) for store in (compressed, plain)]
    row("  --compress: size", sizes[0] / sizes[1], "×", detail=f"read in {unpacked:.3g} s against {direct:.3g} s")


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
