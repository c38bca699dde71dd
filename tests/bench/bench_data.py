"""Conversion and loading, on random values of the paper's size."""

import os
import shutil
import subprocess

import numpy as np

import datastore
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.readers.images import image_layout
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
    layout = image_layout("random", (32, 32), np.zeros(len(images)), ["none"], {"train": len(images)})
    writer.write(Computed("images", layout, lambda: iter(images)), scratch / "images")
    loader = Loader(datastore.open(scratch / "images"))
    batches = np.array_split(random.permutation(len(images)), len(images) // 256)
    row(
        "shuffled CIFAR-size batches, first epoch",
        len(images) / seconds(lambda: [len(loader.items(b)) for b in batches]),
        "images/s",
        100_000,
    )
