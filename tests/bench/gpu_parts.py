"""The parts of `make bench-gpu`. Each takes a scratch folder that they all share."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import datastore
import hpc
from tests.bench.bench_refiner import against_plain
from tests.bench.bench_streaming import streaming
from tests.bench.bench_vtvfm import against_plain_objective
from tests.bench.measure import gemm_rate, interleaved, row
from tests.bench.training import Tuned
from tests.commands import run
from tests.support import EXACT, assert_agree, cli

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SIMULATIONS = {
    "refiner": ("fit", "n=16", "frames=40", "spinup=0.5", "viscosity=0.03"),
    "vtvfm": ("ks2d", "n=8", "frames=60", "spinup=5"),
    "streaming": ("wake", "re=[6300]", "aoa=[10]", "frames=100"),
}


def target(value):
    """A rehearsal has no targets."""
    return value if ON_GPU else None


def cubes(scratch):
    """Simulated turbulence, with one window to train on and one to validate."""
    path = scratch / "cubes"
    run("data", "simulate", "fit", path, f"n={128 if ON_GPU else 16}", "frames=22", "spinup=0.5")
    run("data", "split", path, "--fractions", "0.5,0.5,0")
    return datastore.open(path)


def smoke_training(scratch, method):
    """The arguments that train a tiny model, and the run that they give on the CPU."""
    flow, *settings = SIMULATIONS[method]
    run("data", "simulate", flow, scratch / flow, *settings, "device=cpu")
    train = ("train", f"{method}/smoke", "--store", scratch / flow, *EXACT)
    run(*train, "--out", scratch / method)
    return train, scratch / method


def doctor(scratch):
    if not ON_GPU:
        print("No GPU: this is a rehearsal, and its figures say nothing of one.")
    print(cli("doctor", scratch, status=None).stdout)
    row("bf16 GEMM rate", gemm_rate(torch.device(DEVICE), torch.bfloat16) / 1e12, "TFLOP/s")


def agreement(scratch):
    """Each method on the device against the CPU, and a live stream, which on a GPU replays a CUDA graph."""
    for method in SIMULATIONS:
        train, reference = smoke_training(scratch, method)
        run(*train, "--out", scratch / f"{method}-{DEVICE}", f"engine.device={DEVICE}")
        assert_agree(scratch / f"{method}-{DEVICE}", reference, 1e-3)
        print(f"{method} on {DEVICE} agrees with the CPU")
    windows = datastore.open(scratch / "wake").read()[..., ::2, ::2].transpose(0, 2, 3, 1).reshape(-1, 20, 32, 64, 2)
    ours, theirs = (hpc.load(scratch / "streaming", where).stream() for where in (DEVICE, "cpu"))
    for window in windows:
        np.testing.assert_allclose(ours.step(window).forecast.cpu(), theirs.step(window).forecast, atol=1e-4)
    print(f"a live stream on {DEVICE} agrees with the CPU")


def ranks_and_deepspeed(scratch):
    """Both back ends on all of the GPUs, up to four."""
    train, reference = smoke_training(scratch, "refiner")
    ranks = min(4, torch.cuda.device_count()) if ON_GPU else 2
    for backend in ("ddp", "deepspeed"):
        if backend == "deepspeed" and not find_spec("deepspeed"):
            print("DeepSpeed is not installed, so it is left out")
            continue
        settings = (f"engine.device={DEVICE}", f"engine.backend={backend}", "engine.zero=2")
        cli(*train, "--out", scratch / backend, *settings, "--nproc", ranks)
        assert_agree(scratch / backend, reference, 1e-3)
        print(f"{backend} on {ranks} × {DEVICE} agrees with one process on the CPU")


def paper_refiner(scratch, *overrides):
    rate = against_plain(cubes(scratch), target(5), *overrides)
    row(
        "  share of the GEMM rate in training",
        100 * rate / gemm_rate(torch.device(DEVICE), torch.bfloat16),
        "%",
        target(40),
    )


def compiled_refiner(scratch):
    small = [] if ON_GPU else ["model.multipliers=[1]", "model.blocks=1"]  # a CPU takes seconds to compile each shape
    eager, compiled = (
        Tuned("refiner/paper-fit", cubes(scratch), *small, f"engine.compile={setting}", "engine.recompute=norms")
        for setting in ("false", "true")
    )
    times = interleaved(compiled.step, eager.step, warm=2)
    row("paper's step with engine.compile, against without", times[1] / times[0], "×", detail=f"{times[0]:.4g} s")


def memory_plan(scratch):
    """The plan beside the allocator's own peak, with the allocator held to a 12 GB card."""
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, 11.5e9 / torch.cuda.mem_get_info()[1]))
    tuned = Tuned("refiner/paper-fit", cubes(scratch), f"engine.memory_gb={0.88 * 12e9 / 2**30}")
    print(tuned.plan.describe())
    tuned.step()  # in which cuDNN tries out algorithms, with whatever workspace there is
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    tuned.step()
    tuned.trainer.validation_scores()
    if ON_GPU:
        row("planned memory over the allocator's peak", tuned.plan.memory / torch.cuda.max_memory_allocated(), "×", 1)


def default_refiner(scratch):
    store = cubes(scratch)
    tuned = Tuned("refiner/default", store)
    row(f"refiner/default's step at {store.space[0]}³", 1e3 * interleaved(tuned.step, repeats=5, warm=3)[0], "ms")
    tuned.model.compute_dtype, history = tuned.dtype, store.read(0, 5)[None]
    row("  its forecast of a round", 1e3 * interleaved(lambda: tuned.model.forecast(history).cpu(), repeats=2)[0], "ms")


def cifar(scratch):
    against_plain_objective(scratch, 64 if ON_GPU else 1, target(2.5))


def streaming_steps(scratch):
    streaming(scratch / "streaming-speed")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
