"""Each feature through the command line and through Python, at two sizes, beside its plain form and the machine."""

import os
import shutil

import numpy as np
import torch

from hpc.engine.devices import choose_dtype
from tests.bench import features
from tests.bench.measure import benchmark, command, gemm_rate, in_process, interleaved, seconds

COLUMNS = ("command s", "GiB", "Python s", "plain s", "plain/command", "plain/Python", "limit s")


def machine(scratch):
    """FLOP/s in the precision that `auto` picks, and bytes/s for a copy in memory and for a synced write."""
    source, target = np.ones((2, 1 << 28), np.uint8)

    def write():
        with (scratch / "probe").open("wb") as file:
            file.write(source)
            os.fsync(file.fileno())

    copying, writing = interleaved(lambda: torch.from_numpy(target).copy_(torch.from_numpy(source)), write)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rates = {"gemm": gemm_rate(device, choose_dtype("auto", device))}
    return rates | {"memory": source.nbytes / copying, "disk": source.nbytes / writing}


def measure(make, folder, scale, rates):
    folder.mkdir()
    case, whole = make(folder, scale), []
    forms = [lambda: whole.append(command(*case.arguments)), case.python or (lambda: in_process(*case.arguments))]
    times = []
    for _ in range(2):  # they take turns, and the better of two rounds counts
        times.append([])
        for form in (*forms, case.plain):
            times[-1].append(seconds(form) if form else np.nan)
            shutil.rmtree(folder / "out", ignore_errors=True)
    shutil.rmtree(folder)
    (taken, peak), (_, python, plain) = min(whole), np.min(times, 0)
    limit = case.work[0] / rates[case.work[1]] if case.work else np.nan
    return np.array([taken, peak, python, plain, plain / taken, plain / python, limit])


def table(scratch, cases):
    rates = machine(scratch)
    print(", ".join(f"{name} {rate / 1e9:.3g} G/s" for name, rate in rates.items()))
    print(" " * 24, *(f"{name:>13}" for name in COLUMNS))
    for name, make in cases.items():
        if os.environ.get("EDDYLINE_FEATURE", "") in name:
            small, large = (measure(make, scratch / "case", scale, rates) for scale in (1, 10))
            for label, values in ((name, small), ("  ten times as large", large), ("  growth", (large / small)[:4])):
                print(f"{label:<24}", *(f"{'-' if np.isnan(v) else f'{v:.3g}':>13}" for v in values), flush=True)


@benchmark
def data_interfaces(scratch):
    table(scratch, features.DATA)


@benchmark
def model_interfaces(scratch):
    table(scratch, features.MODELS)
