"""What a second rank costs here, and from that a projection to many GPUs."""

import statistics

import numpy as np
import psutil

from tests.bench.bench_refiner import simulated
from tests.bench.bench_vtvfm import image_store
from tests.bench.measure import benchmark, command, row
from tests.bench.training import Tuned
from tests.support import metrics

STEPS = 12
#: Assumed, not measured: a GPU's sustained FLOP/s; bytes/s within a node of 8 and between nodes; seconds a hop.
RATE, WITHIN, BETWEEN, HOP = 250e12, 200e9, 25e9, 10e-6


def efficiency(seconds, gradient, gpus):
    """A ring within each node and one between the nodes, after the backward pass has ended."""
    rings = ((min(gpus, 8), WITHIN), (-(-gpus // 8), BETWEEN))
    return seconds / (seconds + sum(2 * (n - 1) * (gradient / n / speed + HOP) for n, speed in rings))


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


@benchmark
def scaling(scratch):
    store, seconds = simulated(scratch, 32), {}
    for ranks in (1, 2):
        run, before = scratch / str(ranks), loopback_bytes()
        options = ("--nproc", ranks, f"train.batch={ranks}", f"train.steps={STEPS}", "train.validate_every=0")
        command(
            "train",
            "refiner/paper-fit",
            "--store",
            store.path,
            "--out",
            run,
            *options,
            env={"OMP_NUM_THREADS": str(ranks)},
        )
        seconds[ranks] = ranks / statistics.median(line["samples_per_s"] for line in metrics(run)[3:])
    detail = f"a step takes {seconds[1]:.2f} s on one rank and {seconds[2]:.2f} s on two"
    row("weak scaling, paper-size at 32³, two ranks of one core", 100 * seconds[1] / seconds[2], "%", 85, detail=detail)
    sent = (loopback_bytes() - before) / (2 * STEPS + 1)  # rank 0 also sends the weights once
    refiner = Tuned("refiner/paper-fit", store).model
    per_parameter = sent / sum(p.numel() for p in refiner.parameters())
    row("  sent by each rank in a step", sent / 1e6, "MB", detail=f"{per_parameter:.2f} bytes a parameter")

    cifar = Tuned("vtvfm/cifar10", image_store(scratch / "images", np.zeros((2, 3, 32, 32), "u1"), np.zeros(2), 2))
    print("Projected weak-scaling efficiency on 8, 16, 32, 64, 128 and 256 GPUs:")
    for name, model, flops in (
        ("refiner, one 128³ cube a GPU", refiner, 3 * refiner.net.cost([128] * 3)[0]),
        ("refiner, one 64³ crop a GPU", refiner, 3 * refiner.net.cost([64] * 3)[0]),
        ("VTV-FM, 64 CIFAR images a GPU", cifar.model, 64 * cifar.flops),
    ):
        gradient = per_parameter * sum(p.numel() for p in model.parameters())
        shares = (f"{efficiency(flops / RATE, gradient, 2**power):.0%}" for power in range(3, 9))
        print(f"  {name}: {flops / 1e12:.1f} TFLOP and {gradient / 1e6:.0f} MB a step;", *shares)
