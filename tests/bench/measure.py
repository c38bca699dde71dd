"""Timing, and the rows that benchmarks report."""

import os
import statistics
import subprocess
import time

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


def interleaved(*works, repeats=3, warm=True):
    """The median seconds of each, taking turns so that all meet the same machine."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + warm)]
    return [statistics.median(times) for times in zip(*rounds[warm:], strict=True)]


def command(*arguments, program=EDDYLINE, env=None):
    """(seconds, peak GiB of the largest process) of a whole command."""
    began = time.perf_counter()
    line = [*map(str, program), *map(str, arguments)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=os.environ | (env or {}))
    said = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, said
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def row(what, value, unit, least=None, most=None, detail=""):
    target = f"≥ {least:g}" if least is not None else f"≤ {most:g}" if most is not None else ""
    met = (least is None or value >= least) and (most is None or value <= most)
    print(f"{what:<58} {value:>9.4g} {unit:<9} {target:<9} {'' if met else 'MISSED':<7} {detail}", flush=True)


def ratio(what, ours, plain, least=None):
    row(what, plain / ours, "×", least, detail=f"{ours:.4g} s against {plain:.4g} s")
