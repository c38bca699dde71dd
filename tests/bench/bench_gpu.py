"""`make bench-gpu`: checks the CUDA paths, then times them. Without a GPU it rehearses on the CPU at a small size."""

import numpy as np
import torch

import datastore
import hpc
from tests.bench.bench_refiner import against_plain, simulated
from tests.bench.bench_streaming import streaming
from tests.bench.bench_vtvfm import against_plain_objective
from tests.bench.measure import command, experiment, gemm_rate, row
from tests.support import EXACT, assert_agree, cli, metrics

SIMULATIONS = {
    "refiner": ("fit", "n=16", "frames=40", "spinup=0.5", "viscosity=0.03"),
    "vtvfm": ("ks2d", "n=8", "frames=60", "spinup=5"),
    "streaming": ("wake", "re=[6300]", "aoa=[10]", "frames=100"),
}


def check(scratch, device):
    """Each method on the device against the CPU, and both back ends on all of the GPUs."""
    ranks = min(4, max(1, torch.cuda.device_count()))
    for method, (flow, *settings) in SIMULATIONS.items():
        cli("data", "simulate", flow, scratch / flow, *settings)
        train = ("train", f"{method}/smoke", "--store", scratch / flow, *EXACT)
        cli(*train, "--out", scratch / method)
        for backend in ("ddp", "deepspeed") if method == "refiner" else ("ddp",):
            run = scratch / f"{method}-{backend}"
            cli(
                *train,
                "--out",
                run,
                f"engine.device={device}",
                f"engine.backend={backend}",
                "engine.zero=2",
                "--nproc",
                ranks,
            )
            assert_agree(run, scratch / method, 1e-3)
            print(f"{method} under {backend} on {ranks} × {device} agrees with the CPU", flush=True)
    windows = datastore.open(scratch / "wake").read()[..., ::2, ::2].transpose(0, 2, 3, 1).reshape(-1, 20, 32, 64, 2)
    ours, theirs = (hpc.load(scratch / "streaming", where).stream() for where in (device, "cpu"))
    for window in windows:
        np.testing.assert_allclose(ours.step(window).forecast.cpu(), theirs.step(window).forecast, atol=1e-4)
    print(f"a live stream on {device} agrees with the CPU", flush=True)


@experiment
def gpu(scratch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = device == "cuda"
    print(
        torch.cuda.get_device_name() if on_gpu else "No GPU: this is a rehearsal, and its figures say nothing of one."
    )
    check(scratch, device)
    gemm = gemm_rate(torch.device(device), torch.bfloat16)
    row("bf16 GEMM rate", gemm / 1e12, "TFLOP/s")
    store = simulated(scratch, 128 if on_gpu else 16)
    for fused in ("false", "true"):
        print(f"engine.compile={fused}", flush=True)
        rate = against_plain(store, 5 if on_gpu else None, f"engine.compile={fused}")
        row("  share of the GEMM rate in training", 100 * rate / gemm, "%", 40 if on_gpu else None)
        torch.cuda.empty_cache()
    command(
        "train",
        "refiner/paper-fit",
        "--store",
        store.path,
        "--out",
        scratch / "tight",
        "train.steps=2",
        "engine.memory_gb=11.17",
    )
    row(
        "  peak memory when asked to fit 12 GB",
        metrics(scratch / "tight")[-1]["peak_memory_gb"] * 2**30 / 1e9,
        "GB",
        most=12,
    )
    against_plain_objective(scratch, 64 if on_gpu else 1, 2.5 if on_gpu else None)
    streaming(scratch / "speed")
