"""VTV-FM's speed against its plain form, and its quality at sizes that a CPU can train."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import ot
import torch

import datastore
import hpc
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.readers.cifar import CLASSES
from datastore.convert.readers.images import image_layout
from hpc.engine.run import read_lines
from hpc.nets.mlp import MLP
from hpc.vtvfm import pairing, samplers, scores
from tests.bench.measure import benchmark, experiment, interleaved, ratio, row
from tests.bench.study import on_each_core, result, simulated, trained, workplace
from tests.bench.training import Tuned, plain_vtvfm_step
from tests.reference import vtvfm as plain
from tests.support import public, real_cifar

SHAPES = ["moons", "swissroll", "checkerboard", "lines", "tree", "star"]


def cifar_store(path):
    return image_store(path, *real_cifar(), 3500)


def image_store(path, images, labels, train):
    layout = image_layout("cifar10", (32, 32), labels, CLASSES, {"train": train, "test": len(images) - train})
    writer.write(Computed("CIFAR-10", layout, lambda: iter(images)), path)
    return datastore.open(path)


@benchmark
def vtvfm(scratch):
    images = real_cifar()[0][:256].reshape(256, -1) / np.float32(127.5) - 1
    sources = np.random.default_rng(0).standard_normal(images.shape, np.float32) * 2**0.5
    uniform, epsilon = np.full(256, 1 / 256), 0.3 * pairing.centred_costs(sources, images).std()

    def theirs():
        costs = ot.dist(sources, images).astype(np.float64)
        return ot.sinkhorn(uniform, uniform, costs, epsilon, "sinkhorn_log", stopThr=pairing.TOLERANCE / 16)

    assert pairing.marginal_error(theirs()) <= pairing.TOLERANCE
    times = interleaved(lambda: pairing.partners(sources, images, "sinkhorn", 0.3, uniform), theirs, repeats=9)
    ratio("pairing 256 CIFAR images, against POT's log-domain Sinkhorn", *times, least=3)
    against_plain_objective(scratch, 16, 2.5)


def against_plain_objective(scratch, size, least):
    """On random pixels, which take as long as any."""
    pixels = np.random.default_rng(0).integers(256, size=(256, 3, 32, 32), dtype=np.uint8)
    tuned = Tuned("vtvfm/cifar10", image_store(scratch / "random", pixels, np.zeros(256), 256), f"train.batch={size}")
    ratio(
        f"paper-size CIFAR step, `full` objective, batch {size}",
        *interleaved(tuned.step, plain_vtvfm_step(tuned), repeats=1),
        least=least,
    )


def compare_samplers(name, run, count):
    """End-point errors against a 600-step solution, in float32."""
    model = hpc.load(run, precision="fp32")
    x, v = torch.randn(2, count, *model.shape, generator=torch.Generator().manual_seed(0))

    def end(sampler, steps):
        return sampler(lambda x, v, t: model(x, v, x.new_full((len(x),), t)), x, v, 1, steps)

    exact = end(samplers.multistep, 600)
    ours, theirs = ((end(s, 100) - exact).flatten(1).norm(dim=1).mean() for s in (samplers.multistep, samplers.verlet))
    row(
        f"{name}: error of multistep (100 calls) over Verlet's (200)",
        ours / theirs,
        "",
        most=1,
        detail=f"{ours:.2g} against {theirs:.2g}",
    )


def yardstick(store, run):
    """First-order flow matching with the same network, pairing and steps: (W2 at equal calls, seconds)."""
    model, points, random = hpc.load(run), store.read(), np.random.default_rng(0)
    (mean, std), jitter, network = store.statistics(), model.recipe.jitter(store), model.recipe.model

    def truth(split, count):
        return points[random.choice(store.windows(split, 1), count)] + jitter * std * random.standard_normal(
            (count, 2), np.float32
        )

    torch.manual_seed(0)
    torch.set_num_threads(1)
    began = time.thread_time()
    net = plain.train_first_order(
        MLP(2, 2, width=network.width, depth=network.depth, features=network.features),
        (truth("train", 200_000) - mean) / std,
        model.recipe.train,
        lambda a, b, uniform: pairing.partners(a, b, "sinkhorn", model.recipe.bridge.epsilon, uniform),
    )
    seconds = time.thread_time() - began
    draws = [
        plain.sample_first_order(net, torch.randn(2000, 2), model.recipe.evaluate.steps).numpy() * std + mean
        for _ in range(10)
    ]
    return np.mean(
        [scores.wasserstein(draw, truth(model.recipe.default_split(store), 2000)) for draw in draws]
    ), seconds


@experiment
def vtvfm_2d(scratch):
    folder = workplace(scratch)
    torch.set_num_threads(1)
    result("data", "convert", public("datasaurus/DatasaurusDozen-Long.tsv"), folder / "dino.zarr", "--dataset", "dino")

    def one(shape):
        store = simulated(folder / f"{shape}.zarr", "points", f"shape={shape}")
        seconds = trained(folder / shape, "vtvfm/toy", store)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            first = apart.submit(yardstick, datastore.open(store), folder / shape).result()
        return seconds, result("evaluate", folder / shape)["rows"], first

    for shape, (seconds, (ours, floor), first) in on_each_core(one, ["dino", *SHAPES]):
        detail = f"W2 {ours['values']['w2']:.3f} in {seconds:.0f} s; floor {floor['values']['w2']:.3f}; "
        detail += f"first order {first[0]:.3f} in {first[1]:.0f} s"
        row(f"{shape}: W2 over its floor", ours["values"]["w2_over_floor"], "", most=1.3, detail=detail)
    compare_samplers("moons", folder / "moons", 2000)


@experiment
def vtvfm_fields(scratch):
    folder = workplace(scratch)

    def one(name):
        store = (
            cifar_store(folder / "cifar.zarr").path
            if name == "cifar"
            else simulated(folder / f"{name}.zarr", name, "n=32")
        )
        seconds = trained(folder / name, "vtvfm/cifar10-cpu" if name == "cifar" else "vtvfm/pde-cpu", store)
        return seconds, [entry["values"] for entry in result("evaluate", folder / name)["rows"]]

    for name, (seconds, (ours, floor, noise)) in on_each_core(one, ["cifar", "ns2d", "ks2d"]):
        losses = [list(entry.values())[-1] for entry in read_lines(folder / name / "validation.jsonl")]
        detail = f"{seconds:.0f} s; held-out loss {losses[0]:.3f} -> {losses[-1]:.3f}"
        row(
            f"{name}: PSD log-L2 over white noise's",
            ours["psd_log_l2"] / noise["psd_log_l2"],
            "",
            most=0.25,
            detail=detail,
        )
        for key in floor:
            row(f"  {key}", ours[key], "", detail=f"truth against truth {floor[key]:.3g}; white noise {noise[key]:.3g}")
    for name in ("cifar", "ns2d"):
        compare_samplers(name, folder / name, 4)
