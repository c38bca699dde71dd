"""The wheel as a stranger would use it, and files written at format version 1."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import datastore
import hpc
from tests.support import ROOT, cli, cli_json, metrics, refused

VERSION_1 = ROOT / "tests" / "fixtures" / "version-1"


def test_a_version_1_store_and_run_open_whole(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "old")
    store = datastore.open(folder / "store")
    assert cli_json("data", "verify", store.path)["faults"] == []
    forecast = hpc.load(folder / "run").forecast(store.read(0, 2)[None])
    np.testing.assert_allclose(forecast, np.load(folder / "forecast.npy"), atol=1e-5)
    assert (
        "Resuming from step 3"
        in cli("train", "run/config.yaml", "--store", "store", "--out", "run", "train.steps=4", cwd=folder).stderr
    )
    assert len(metrics(folder / "run")) == 4 and cli("report", "run", cwd=folder).stdout.endswith("report.html\n")


def output_of(weights):
    model, random = hpc.load(weights), np.random.default_rng(0)
    if weights.name.startswith("refiner"):
        return model.forecast(0.3 * random.standard_normal((1, 2, 4, 16, 16, 16)), 4).numpy()[..., ::4, ::4, ::4]
    if weights.name.startswith("vtvfm"):
        return model.sample(3, steps=4)
    return np.stack(model.stream(adapter="none").step(0.1 + 0.02 * random.standard_normal((4, 8, 12, 2))))


@pytest.mark.parametrize(
    "name", ["refiner-prior", "vtvfm-points", "vtvfm-snapshots", "streaming-compact", "streaming-fno"]
)
def test_version_1_weights_of_every_kind_give_what_they_gave(name):
    weights = VERSION_1 / "weights" / f"{name}.safetensors"
    np.testing.assert_allclose(output_of(weights), np.load(weights.with_suffix(".npy")), rtol=1e-3, atol=1e-4)


def test_the_wheel_works_without_extras_beside_a_users_own_folders(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    venv.create(tmp_path / "env", symlinks=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "env/bin/python",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed from this environment, without the extras or this checkout.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not any(
            name in entry.name.lower()
            for name in ("eddyline", "deepspeed", "mpi4py", "wandb", "zarr", "xarray", "__pycache__")
        ):
            (packages / entry.name).symlink_to(entry)
    work = tmp_path / "work"
    for name in ("jobs", "configs", "hpc"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise SystemExit('shadowed')")
    there = {"program": [tmp_path / "env/bin/eddyline"], "cwd": work, "env": {"PYTHONPATH": ""}}
    train = ("train", "refiner/smoke", "--store", shutil.copytree(VERSION_1 / "store", work / "store"), "--out", "run")
    assert "pip install '.[deepspeed]'" in refused(*train, "model.history=2", "engine.backend=deepspeed", **there)
    cli(*train, "--nproc", 2, "model.history=2", "train.steps=2", **there)
    cli("submit", "--cluster", "local", "--wait", "--dir", "job", "--", "report", "run", **there)
    assert "data:image/png" in (work / "run" / "report.html").read_text()
    assert str(packages) in (work / "job" / "plan.json").read_text()
