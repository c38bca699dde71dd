"""Timing, and the rows that benchmarks report."""

import io
import os
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import torch

from jobs.cli import app
from tests.support import EDDYLINE

QUICK, SLOW = {}, {}


def benchmark(function):
    QUICK[function.__name__] = function
    return function


def experiment(function):
    """A benchmark that takes minutes, and so runs only when it is named."""
    SLOW[function.__name__] = function
    return function


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def interleaved(*works, repeats=3, warm=1):
    """The median seconds of each, taking turns so that all meet the same machine. `warm` rounds do not count."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + warm)]
    return [statistics.median(times) for times in zip(*rounds[warm:], strict=True)]


#: Linux starts a child's peak at its parent's, so a small process stands between the benchmark and the command.
_METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


def command(*arguments, env=None):
    """(seconds, peak GiB of the largest process) of a whole command."""
    line = [sys.executable, "-c", _METER, *EDDYLINE, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}))
    assert done.returncode == 0, done.stderr
    return tuple(map(float, done.stdout.split()))


def in_process(*arguments):
    """A command without the start of Python and its imports."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app(list(map(str, arguments)), standalone_mode=False)


def gemm_rate(device, dtype):
    """FLOP/s of a large matrix product."""
    matrix = torch.randn(2 * [8192 if device.type == "cuda" else 3072], device=device, dtype=dtype)
    return 8 * len(matrix) ** 3 / interleaved(lambda: [matrix @ matrix for _ in range(4)][-1][0, 0].item())[0]


def row(what, value, unit, least=None, most=None, detail=""):
    target = f"≥ {least:g}" if least is not None else f"≤ {most:g}" if most is not None else ""
    met = (least is None or value >= least) and (most is None or value <= most)
    print(f"{what:<58} {value:>9.4g} {unit:<9} {target:<9} {'' if met else 'MISSED':<7} {detail}", flush=True)


def ratio(what, ours, plain, least=None):
    row(what, plain / ours, "×", least, detail=f"{ours:.4g} s against {plain:.4g} s")
