"""The wheel as a stranger would use it, and files written at each format version."""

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
from hpc.engine import identity
from hpc.engine.run import Run
from tests.support import ROOT, cli, cli_json, metrics, refused, tensors

FIXTURES = ROOT / "tests" / "fixtures"
VERSION_1 = FIXTURES / "version-1"


@pytest.mark.parametrize("fixture", ["version-1", "version-2/training"])
def test_a_run_of_each_version_opens_whole_and_resumes(tmp_path, fixture):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "old")
    store = datastore.open(shutil.copytree(VERSION_1 / "store", folder / "store", dirs_exist_ok=True))
    assert cli_json("data", "verify", store.path)["faults"] == []
    forecast = hpc.load(folder / "run").forecast(store.read(0, 2)[None])
    np.testing.assert_allclose(forecast, np.load(folder / "forecast.npy"), atol=1e-5)
    definition = identity.definition(Run(folder / "run").record)
    assert (
        "Resuming from step 3"
        in cli("train", "run/config.yaml", "--store", "store", "--out", "run", "train.steps=4", cwd=folder).stderr
    )
    assert identity.definition(Run(folder / "run").record) == definition, "it is still a seed of the same experiment"
    assert len(metrics(folder / "run")) == 4 and cli("report", "run", cwd=folder).stdout.endswith("report.html\n")


def output_of(weights):
    model, random = hpc.load(weights), np.random.default_rng(0)
    if weights.name.startswith("refiner"):
        return model.forecast(0.3 * random.standard_normal((1, 2, 4, 16, 16, 16)), 4).numpy()[..., ::4, ::4, ::4]
    if weights.name.startswith("vtvfm"):
        return model.sample(3, steps=4)
    return np.stack(model.stream(adapter="none").step(0.1 + 0.02 * random.standard_normal((4, 8, 12, 2))))


@pytest.mark.parametrize(
    "weights",
    sorted(FIXTURES.glob("version-*/weights/*.safetensors")),
    ids=lambda path: str(path.relative_to(FIXTURES)),
)
def test_weights_of_every_version_and_kind_give_what_they_gave(weights):
    np.testing.assert_allclose(output_of(weights), np.load(weights.with_suffix(".npy")), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel. It borrows the dependencies of this one, but for three extras."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", *folder.glob("*.whl")], check=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not any(name in entry.name.lower() for name in ("eddyline", "deepspeed", "mpi4py", "wandb", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    return folder / "env"


def test_the_wheel_works_without_extras_beside_a_users_own_folders(installed, tmp_path):
    for name in ("jobs", "configs", "hpc"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('shadowed')")
    there = {"program": [installed / "bin/eddyline"], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    store = shutil.copytree(VERSION_1 / "store", tmp_path / "store")
    train = ("train", "refiner/smoke", "--store", store, "--out", "run")
    assert "pip install '.[deepspeed]'" in refused(*train, "model.history=2", "engine.backend=deepspeed", **there)
    cli(*train, "--nproc", 2, "model.history=2", "train.steps=2", **there)
    cli("submit", "--cluster", "local", "--wait", "--dir", "job", "--", "report", "run", **there)
    assert "data:image/png" in (tmp_path / "run" / "report.html").read_text()
    assert str(installed) in (tmp_path / "job" / "plan.json").read_text()


@pytest.fixture
def example(installed, turbulence, tmp_path):
    """Runs a copy of an example on the installed wheel, and gives what it printed."""

    def run_example(name, *arguments):
        source = (ROOT / "examples" / name).read_text()
        assert len(source.splitlines()) < 60 and source in (ROOT / "docs" / "extending.md").read_text()
        (tmp_path / name).write_text(source)
        there = {"program": [installed / "bin/python"], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
        return cli(name, turbulence, *arguments, **there)

    return run_example


def test_the_example_of_a_network_and_a_loss(example, tmp_path):
    printed = example("own_network.py", "run")
    rows = (line.split() for line in printed.stdout.splitlines()[1:])
    vrmse = {forecast: float(score) for _, round_, forecast, score in rows if round_ == "1"}
    assert "2 rank(s)" in printed.stderr and vrmse["model"] < vrmse["persistence"]
    assert any(tensor.is_complex() for tensor in tensors(tmp_path / "run").values())


def test_the_example_of_a_method(example, tmp_path):
    assert "Denoiser(" in example("own_method.py", "run").stdout
    assert metrics(tmp_path / "run")[-1]["loss"] < 0.3**2, "the noise's own variance"


def test_the_example_of_a_loop(example):
    first, _, last = (float(line.split()[-1]) for line in example("own_loop.py").stdout.splitlines())
    assert last < first / 2
