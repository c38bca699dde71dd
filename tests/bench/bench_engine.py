"""What the engine costs: per step and per save."""

import copy
import os
import statistics
import time

import torch

from hpc.engine.checkpoints import Checkpointer
from hpc.engine.devices import autocast
from hpc.engine.metadata import WeightsMetadata
from hpc.engine.placement import Placement
from hpc.engine.prefetcher import to_device
from hpc.engine.request import Request
from hpc.engine.run import Run, State
from hpc.engine.start import train
from hpc.engine.stop import Stop
from hpc.engine.trainer import Trainer
from hpc.methods import method
from jobs.recipes import resolve
from tests.bench.bench_refiner import simulated
from tests.bench.measure import benchmark, row, seconds
from tests.bench.training import Tuned


def bare_step(tuned):
    """The same model, batches and arithmetic, with nothing around them."""
    parameters, averages = list(tuned.model.parameters()), list(copy.deepcopy(tuned.model).parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    batches = [tuned.task.batch(step, range(tuned.recipe.train.batch)) for step in range(4)]

    def step(index):
        with autocast(tuned.device, tuned.dtype):
            loss = tuned.task.loss(tuned.model, to_device(batches[index % 4], tuned.device))["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 0.005)
        loss.item()

    return step


def overhead(store, out, name, steps, *overrides):
    """Median seconds of a step in the real loop, logging and all, and of a bare step taken right after each."""
    bare, real_step, times = bare_step(Tuned(name, store, *overrides)), Trainer._logged_step, []

    def both(self):
        began = time.perf_counter()
        result = real_step(self)
        times.append((time.perf_counter() - began, seconds(lambda: bare(len(times)))))
        return result

    Trainer._logged_step = both
    recipe = resolve(name, [*overrides, f"train.steps={steps}", "train.validate_every=0"])
    train(Request(recipe, store, Run(out)), method("refiner"), Placement(), Stop())
    Trainer._logged_step = real_step
    return [statistics.median(column) for column in zip(*times[2:], strict=True)]


@benchmark
def engine(scratch):
    store = simulated(scratch, 32)
    ours, bare = overhead(
        store, scratch / "tiny", "refiner/smoke", 500, "data.crop=4", "train.batch=1", "model.multipliers=[1]"
    )
    row(
        "engine's overhead on a tiny model",
        1e3 * (ours - bare),
        "ms/step",
        most=1,
        detail=f"bare step {1e3 * bare:.2f} ms",
    )
    ours, bare = overhead(store, scratch / "paper", "refiner/paper-fit", 14)
    row(
        "engine's overhead on the paper-size refiner at 32³",
        100 * (ours / bare - 1),
        "%",
        most=3,
        detail=f"bare step {bare:.2f} s",
    )


@benchmark
def saving(scratch):
    tuned, run = Tuned("refiner/paper-fit", simulated(scratch, 16)), Run(scratch)
    parts = tuned.trainer._checkpoint_parts(tuned.trainer.backend.optimizer_state())
    run.metrics.touch()
    run.validation.touch()
    metadata = WeightsMetadata(recipe=tuned.recipe.model_dump(), data=tuned.model.data)
    saver, times = Checkpointer(run, metadata, tuned.task.store.frame_digests(), 1), []
    saver.reserve(parts, trained=parts["model"].keys())
    saver.wait()

    def plain():
        with (scratch / "plain.pt").open("wb") as file:
            torch.save(parts, file)
            file.flush()
            os.fsync(file.fileno())

    for step in range(1, 5):
        stall = seconds(lambda: saver.save(State(step), parts))  # noqa: B023
        saver.wait()
        times.append((stall, seconds(plain)))
    stall, whole = (statistics.median(column) for column in zip(*times[1:], strict=True))
    row(
        "a save's stall, as a share of torch.save with fsync",
        stall / whole,
        "",
        most=1 / 3,
        detail=f"{stall:.3f} s against {whole:.2f} s",
    )
    row("  the first save", times[0][0] / whole, "", most=1 / 3)
