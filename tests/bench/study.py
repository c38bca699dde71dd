"""Experiments made of many small runs, one per core."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import finish, start


def workplace(scratch):
    """EDDYLINE_STUDY names a folder that keeps the runs, so that a study can be continued and looked at."""
    folder = Path(os.environ.get("EDDYLINE_STUDY", scratch))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def on_each_core(function, items):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from zip(items, pool.map(function, items), strict=True)


def result(*arguments):
    return json.loads(finish(start(*arguments, "--json"), timeout=None).stdout)


def simulated(store, flow, *settings):
    if not (store / "zarr.json").exists():
        result("data", "simulate", flow, store, *settings)
    return store


def trained(run, recipe, store, *overrides):
    """Trains on one core, and gives the processor seconds of the whole command, set-up included."""
    record = run.with_name(run.name + ".seconds")
    if not record.exists():
        process = start("train", recipe, "--store", store, "--out", run, *overrides)
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, said
        record.write_text(str(usage.ru_utime + usage.ru_stime))
    return float(record.read_text())
