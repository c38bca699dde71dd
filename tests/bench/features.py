"""Every feature as a case to time. Each function takes an empty folder and a scale, which is 1 or 10."""

import csv
import itertools
import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import zarr

import datastore
import hpc
from datastore.physics import lattice
from datastore.physics.simulation import flow_class
from hpc.inference.importing import import_checkpoint
from hpc.streaming.harness import ORGANISERS
from hpc.vtvfm import samplers
from tests.bench import sources
from tests.bench.measure import in_process
from tests.bench.training import Tuned, plain_fno_step, plain_vtvfm_step
from tests.reference import data, refiner, streaming
from tests.support import convert, save_cubes, solenoidal


class Case(NamedTuple):
    #: A command that leaves nothing but `out`, in the case's folder.
    arguments: tuple
    plain: Callable | None = None
    #: The same through the documented Python API. Where there is none, the command is called within this process.
    python: Callable | None = None
    #: The unavoidable work, as (amount, the machine's rate that limits it).
    work: tuple[float, str] | None = None


def converting(write, folder, scale):
    (folder / "in").mkdir()
    read = write(folder / "in", scale)
    arguments = ("data", "convert", folder / "in", folder / "out")
    return Case(arguments, lambda: data.to_zarr(read(), folder / "out"), work=(read().nbytes, "disk"))


def load(folder, scale):
    sources.cubes(folder / "in", scale)
    path = convert(folder / "in", folder / "store").path
    read = lambda: datastore.open(path).read()  # noqa: E731
    return Case(("data", "verify", path), lambda: zarr.open(path / "fields")[:], read, (read().nbytes, "memory"))


def simulate_tgv(folder, scale):
    """At this time step both take one Runge-Kutta step a frame."""
    arguments = ("data", "simulate", "tgv", folder / "out", "n=45", f"frames={21 * scale}", "dt=0.02")
    return Case(arguments, lambda: data.to_zarr(data.taylor_green(45, 1 / 1600, 0.02, 21 * scale, 1), folder / "out"))


def simulate_plane(flow, spinup, interval, folder, scale):
    """The plain form integrates one run after another, with the same time step."""
    settings = {"n": 45, "frames": 40 * scale, "spinup": spinup, "interval": interval}
    step, starts = flow_class(flow)(**settings).longest_step(), sources.noise(2 * scale, 45, 45)

    def plain():
        runs = [data.plane_flow(flow, start, [spinup] + 19 * [interval], step) for start in starts]
        data.to_zarr(np.concatenate(runs), folder / "out")

    return Case(("data", "simulate", flow, folder / "out", *(f"{k}={v}" for k, v in settings.items())), plain)


def simulate_points(folder, scale):
    count = 100_001 * scale
    arguments = ("data", "simulate", "points", folder / "out", f"frames={count}")
    return Case(arguments, lambda: data.to_zarr(data.moons(count), folder / "out"), work=(8 * count, "disk"))


def simulate_wake(folder, scale):
    """2,400 steps of spin-up, and 12 a frame. The plain form has no gusts."""
    arguments = (
        "data",
        "simulate",
        "wake",
        folder / "out",
        f"frames={41 * scale}",
        "re=[7001]",
        "aoa=[7]",
        "piv=false",
    )

    def plain():
        inlets = itertools.repeat(np.float32([[lattice.SPEED], [0]]))
        states = data.tunnel(lattice.airfoil(7), 7001, inlets)
        data.to_zarr(np.array(list(itertools.islice(states, 2400, 2400 + 12 * 41 * scale, 12))), folder / "out")

    return Case(arguments, plain)


_CUBES = ("refiner/paper-fit", "model.width=32", "model.multipliers=[1,2,2]")
_SNAPSHOTS = ("vtvfm/pde-cpu", "train.batch=7", "objective.preset=full")
_RUNS = ("streaming/pretrain", "model.width=20", "train.batch=1")


def _cubes(folder, frames=20):
    source = save_cubes(folder / "in", solenoidal(frames, (27, 27, 27)))
    return convert(source, folder / "store", axes="zyx", periodic="xyz")


def _stored(write, folder, scale=1, **options):
    (folder / "in").mkdir()
    write(folder / "in", scale)
    return convert(folder / "in", folder / "store", **options)


def _train(recipe, store, out, steps):
    return ("train", *recipe, "--store", store.path, "--out", out, f"train.steps={steps}", "train.validate_every=0")


def _trained(recipe, store):
    """A run of one step, and the FLOPs of its network for one sample."""
    in_process(*_train(recipe, store, run := store.path.with_name("run"), 1))
    return run, hpc.load(run).net.cost(store.space)[0]


def _plain_cubes_step(tuned):
    trainer = refiner.PlainTrainer(refiner.PlainNet(32, (1, 2, 2)))
    history, target = torch.from_numpy(tuned.task.store.read(0, 10)).view(2, 1, 20, 27, 27, 27)
    return lambda: trainer.step(history, target, 1, [0.01, 0.001], 0.5, torch.randn_like(target))


def training(recipe, make_store, make_step, steps, folder, scale):
    """The plain form neither reads data nor saves anything."""
    store, steps = make_store(folder), steps * scale
    tuned = Tuned(recipe[0], store, *recipe[1:])
    step, flops = make_step(tuned), tuned.flops * steps * tuned.recipe.train.batch
    return Case(
        _train(recipe, store, folder / "out", steps), lambda: [step() for _ in range(steps)], work=(flops, "gemm")
    )


def _plain_round(net, history):
    return refiner.forecast(net, history, [0.01, 0.001], 2, torch.randn(2, *history.shape))


def evaluate(folder, scale):
    store, net = _cubes(folder, 25), refiner.PlainNet(32, (1, 2, 2))
    run, flops = _trained(_CUBES, store)
    store = _cubes(folder / "other", 9 + scale)

    def plain():
        for start in range(scale):
            history, truth = torch.from_numpy(store.read(start, start + 10)).chunk(2)
            for forecast in (_plain_round(net, history.flatten(0, 1)[None]).view_as(truth), history[[-1] * 5]):
                refiner.metrics(forecast, truth)

    arguments = (
        "evaluate",
        run,
        "--store",
        store.path,
        "--split",
        "all",
        "rounds=1",
        "stride=1",
        "--out",
        folder / "out",
    )
    return Case(arguments, plain, work=(5 * scale * flops, "gemm"))


def forecast(folder, scale):
    store, net = _cubes(folder), refiner.PlainNet(32, (1, 2, 2))
    (run, flops), history = _trained(_CUBES, store), store.read(15, 20)

    def plain():
        frames = torch.from_numpy(history).flatten(0, 1)[None]
        for _ in range(2 * scale):
            frames = _plain_round(net, frames)

    arguments = ("forecast", run, "--steps", 10 * scale, "--out", folder / "out")
    return Case(
        arguments, plain, lambda: hpc.load(run).forecast(history[None], 10 * scale), (10 * scale * flops, "gemm")
    )


_snapshots = partial(_stored, sources.snapshots, crop=":31,:33")


def sample(folder, scale):
    """The plain form makes as many calls of the same network, in fp32 and the default layout."""
    (run, flops), count = _trained(_SNAPSHOTS, _snapshots(folder)), 13 * scale
    model = hpc.load(run, precision="fp32").to(memory_format=torch.contiguous_format)
    model.net.layout = torch.contiguous_format

    def plain():
        samplers.verlet(lambda x, v, t: model(x, v, x.new_full((count,), t)), *torch.randn(2, count, 1, 31, 33), 1, 10)

    arguments = ("sample", run, "-n", count, "steps=20", "--out", folder / "out")
    return Case(arguments, plain, lambda: hpc.load(run).sample(count, steps=20), (20 * count * flops, "gemm"))


def replay(folder, scale):
    store, net = _stored(sources.realpde, folder, scale, frames=":67"), streaming.PlainFNO(20).eval()
    torch.save(net.state_dict(), folder / "fno.pt")
    import_checkpoint(folder / "fno.pt", folder / "run", None, None)
    runs = (
        store.read()[..., ::2, ::2]
        .transpose(0, 2, 3, 1)
        .reshape(-1, 67, 32, 64, 2)[:, :60]
        .reshape(-1, 3, 20, 32, 64, 2)
    )

    def plain():
        for windows in runs:
            outputs = np.array(list(streaming.e033(net, ORGANISERS, windows[:-1])))
            streaming.official_scores(*outputs.swapaxes(0, 1), windows[1:])

    def live():
        stream = hpc.load(folder / "run").stream(adapter="e033")
        for windows in runs:
            stream.reset()
            for window in windows[:-1]:
                stream.step(window)

    arguments = (
        "replay",
        folder / "run",
        "--store",
        store.path,
        "--split",
        "all",
        "adapter=e033",
        "--out",
        folder / "out",
    )
    return Case(arguments, plain, live, (2 * len(runs) * hpc.load(folder / "run").net.cost([20, 32, 64])[0], "gemm"))


def score(folder, scale):
    prediction, target = sources.noise(2, 23 * scale, 20, 32, 64, 2)
    np.savez(folder / "p.npz", prediction=prediction, lower=prediction - 0.01, upper=prediction + 0.01)
    np.savez(folder / "t.npz", target=target)

    def plain():
        streaming.official_scores(*np.load(folder / "p.npz").values(), np.load(folder / "t.npz")["target"])

    return Case(("score", folder / "p.npz", folder / "t.npz"), plain, work=(4 * target.nbytes, "memory"))


def _evaluated(folder, copies):
    """Copies of one evaluated run, each with a result that passes for another seed's."""
    run, _ = _trained(("refiner/smoke",), _cubes(folder))
    in_process("evaluate", run, "--split", "all")
    without = shutil.ignore_patterns("checkpoints", "tensorboard")
    runs = [shutil.copytree(run, folder / "runs" / str(index), ignore=without) for index in range(copies)]
    for seed, copy in enumerate(runs):
        (file,) = copy.glob("evaluations/*.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": seed, "weights": str(seed)}))
    return runs


def collect(folder, scale):
    _evaluated(folder, 31 * scale)

    def plain():
        results = [json.loads(file.read_text()) for file in folder.glob("runs/*/evaluations/*.json")]
        with (folder / "plain.csv").open("w") as file:
            csv.writer(file).writerows(row["values"].values() for result in results for row in result["rows"])

    return Case(("collect", folder / "runs"), plain)


def report(folder, scale):
    return Case(("report", *_evaluated(folder, scale), "--out", folder / "report.html"))


DATA = {f"convert {write.__name__}": partial(converting, write) for write in sources.FORMATS} | {
    "load": load,
    "simulate tgv": simulate_tgv,
    "simulate ns2d": partial(simulate_plane, "ns2d", 2, 0.3),
    "simulate ks2d": partial(simulate_plane, "ks2d", 10, 2),
    "simulate points": simulate_points,
    "simulate wake": simulate_wake,
}
MODELS = {
    "train refiner": partial(training, _CUBES, _cubes, _plain_cubes_step, 3),
    "train vtvfm": partial(training, _SNAPSHOTS, _snapshots, plain_vtvfm_step, 3),
    "train streaming": partial(training, _RUNS, partial(_stored, sources.realpde), plain_fno_step, 3),
} | {feature.__name__: feature for feature in (evaluate, forecast, sample, replay, score, collect, report)}
