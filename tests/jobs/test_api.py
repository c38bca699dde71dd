"""The Python API: in this process, on ranks of its own, under torchrun and through a queue."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xarray

import eddyline
from tests.support import BIN, EXACT, ROOT, assert_agree, cli, finish, metrics, save_cubes, start

SMALL = {"train.steps": 3, "refine.levels": 0} | dict(word.split("=") for word in EXACT)
NETWORK = """
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, dims):
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, x):
        return self.conv(x)
"""


def host_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    threads = {thread for thread in threading.enumerate() if not thread.daemon}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return handlers, mask, threads, dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist()


def test_from_an_array_to_a_table_and_the_host_is_as_it_was(turbulence, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    fields, before = eddyline.open(turbulence).read(), host_state()
    store = eddyline.convert(fields, tmp_path / "store", dims="t,c,z,y,x", names=["u", "v", "w", "p"], dt=0.04)
    run = eddyline.train({"extends": "refiner/smoke", "seed": 3}, store, tmp_path / "run", overrides=SMALL)
    result = eddyline.evaluate(run, split="test", overrides={"rounds": 1})
    assert host_state() == before
    np.testing.assert_array_equal(store.read(), fields)
    past, future = eddyline.WindowDataset(store, "test", history=5, horizon=5)[0]
    error = (eddyline.load(run).forecast(past[None], 5)[0] - future).square().mean().sqrt()
    assert result.to_pandas().set_index("forecast").rmse["model"] == pytest.approx(error.item(), rel=0.1)
    assert run.record.recipe["seed"] == 3 and "<table" in result._repr_html_() and result.path.exists()


def test_paths_and_xarray_objects_convert_alike(turbulence, tmp_path):
    fields = eddyline.open(turbulence).read(0, 4)
    dataset = xarray.Dataset({name: (("time", "z", "y", "x"), fields[:, i]) for i, name in enumerate("uvwp")})
    from_files = eddyline.convert(save_cubes(tmp_path / "cubes", fields), tmp_path / "a", stride=2, axes="zyx")
    np.testing.assert_array_equal(eddyline.convert(dataset, tmp_path / "b", stride=2).read(), from_files.read())
    with pytest.raises(eddyline.InputError, match="did you mean stride"):
        eddyline.convert(dataset, tmp_path / "c", strid=2)


def test_training_works_off_the_main_thread_and_a_deadline_raises_stopped(turbulence, tmp_path):
    long = SMALL | {"train.steps": 99999}
    with ThreadPoolExecutor() as pool:
        training = pool.submit(eddyline.train, "refiner/smoke", turbulence, tmp_path, overrides=long, time_limit="0:01")
    with pytest.raises(eddyline.Stopped, match="the deadline"):
        training.result()


def test_importing_is_light_and_changes_nothing():
    code = (
        "import os, sys, threading; before = dict(os.environ); import eddyline; "
        "assert dict(os.environ) == before and threading.active_count() == 1; "
        "assert not {'torch', 'zarr', 'xarray', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
    assert all(getattr(eddyline, name) for name in eddyline.__all__)


SCRIPT = """
import json, sys
sys.path.insert(1, {root!r})
import eddyline, my_nets

settings = {small!r} | {{"model.network": my_nets.Net}}
"""


@pytest.fixture
def project(tmp_path):
    """Writes a script beside the user's module. Neither they nor this checkout are in the folder where it runs."""

    def write(body):
        (tmp_path / "src").mkdir()
        (tmp_path / "src" / "my_nets.py").write_text(NETWORK)
        script = SCRIPT.format(root=str(ROOT), small=SMALL) + body
        (tmp_path / "src" / "script.py").write_text(script)
        return {"cwd": tmp_path, "env": {"PYTHONPATH": ""}}

    return write


def test_a_scripts_own_network_reaches_its_ranks_and_its_queued_jobs(turbulence, tmp_path, project):
    there = project(f"""
store = {str(turbulence)!r}
eddyline.train("refiner/smoke", store, "ranks", overrides=settings, nproc=2)
trains = [
    eddyline.TrainJob(recipe="refiner/smoke", store=store, out=f"seed{{seed}}", overrides=settings | {{"seed": seed}})
    for seed in (0, 1)
]
scores = [eddyline.EvaluateJob(weights=train.out) for train in trains]
job = eddyline.submit([trains, scores], cluster="local", folder="job").wait()
print(json.dumps([job.status(), int(job.collect().to_pandas().n[0])]))

class Local(my_nets.Net): ...
try:
    eddyline.train("refiner/smoke", store, "local", overrides=settings | {{"model.network": Local}}, nproc=2)
except eddyline.InputError as error:
    print(error)
""")
    done = cli("src/script.py", program=[sys.executable], **there)
    outcome, refusal = done.stdout.splitlines()
    assert json.loads(outcome) == ["done", 2] and "Move it into a module" in refusal and "2 rank(s)" in done.stderr
    assert_agree(tmp_path / "ranks", tmp_path / "seed0")
    assert json.loads((tmp_path / "job" / "plan.json").read_text())["code"]["path"] == str(ROOT)


def test_one_script_converts_trains_and_evaluates_on_every_rank_of_torchrun(turbulence, tmp_path, project):
    there = project(f"""
import os, pathlib
fields = eddyline.open({str(turbulence)!r}).read()
store = eddyline.convert(fields, "store", dims="t,c,z,y,x", names="u,v,w,p", shard_mb=0.1)
first = eddyline.train("refiner/smoke", store, "first", overrides=settings)
second = eddyline.train("refiner/smoke", store, "second", overrides=settings, init=first)
result = eddyline.evaluate(second, split="all", overrides={{"stride": 20, "rounds": 1}})
pathlib.Path("rank" + os.environ["RANK"]).write_text(result.to_pandas().to_csv())
""")
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2]
    assert finish(start("src/script.py", program=torchrun, **there)).stderr.count("2 rank(s)") == 2
    np.testing.assert_array_equal(eddyline.open(tmp_path / "store").read(), eddyline.open(turbulence).read())
    assert (tmp_path / "rank0").read_text() == (tmp_path / "rank1").read_text() and len(
        metrics(tmp_path / "second")
    ) == 3


def test_a_queued_command_finds_a_module_in_the_folder_where_it_was_given(turbulence, tmp_path):
    (tmp_path / "my_nets.py").write_text(NETWORK)
    (tmp_path / "jobs.py").write_text("raise SystemExit('shadowed')")
    train = ("train", "refiner/smoke", "--store", turbulence, "--out", "run", "model.network=my_nets:Net")
    cli("submit", "--cluster", "local", "--wait", "--", *train, "refine.levels=0", "train.steps=2", cwd=tmp_path)
    assert len(metrics(tmp_path / "run")) == 2
