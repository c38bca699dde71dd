"""What a name in a recipe or a weights file may lead to."""

import json
import shutil
import sys

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import datastore
import hpc
from hpc.methods import method
from tests.commands import run

MODULE = """
from pathlib import Path
import torch

def note(what):
    Path(__file__).with_name(what).touch()

note("imported")

class Net(torch.nn.Conv3d):
    def __init__(self, in_channels, out_channels, dims):
        super().__init__(in_channels, out_channels, 1)

def function(*args, **options):
    note("called")

class Plain:
    __init__ = function

instance = Net(1, 1, 3)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a user's module in it."""
    (tmp_path / "their_nets.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("their_nets", None)


@pytest.fixture
def trained(folder, turbulence):
    settings = ("model.network=their_nets:Net", "refine.levels=0", "train.steps=1", "train.validate_every=0")
    run("train", "refiner/smoke", "--store", turbulence, "--out", "run", *settings)
    return folder / "run"


def rewrite_recipe(weights, change):
    with safe_open(weights, "numpy") as file:
        metadata = json.loads(file.metadata()["eddyline"])
    change(metadata["recipe"])
    save_file(load_file(weights), weights, {"eddyline": json.dumps(metadata)})


def test_weights_that_name_anything_but_a_module_class_or_a_method_are_refused_uncalled(folder, trained):
    weights = trained / "weights.safetensors"
    assert type(hpc.load(weights).net).__name__ == "Net"
    for name in ("function", "Plain", "instance", "Path"):
        rewrite_recipe(weights, lambda recipe, name=name: recipe["model"].update(network=f"their_nets:{name}"))
        with pytest.raises(datastore.InputError, match=r"not a subclass of torch\.nn\.Module"):
            hpc.load(weights)
    for name in ("function", "Plain", "Net"):
        rewrite_recipe(weights, lambda recipe, name=name: recipe.update(method=f"their_nets:{name}"))
        with pytest.raises(datastore.InputError, match=r"not an instance of eddyline\.Method"):
            hpc.load(weights)
    assert not (folder / "called").exists()


@pytest.mark.parametrize("on_the_path", [False, True])
def test_code_is_never_taken_from_the_run_folder(folder, trained, monkeypatch, on_the_path):
    shutil.move(folder / "their_nets.py", trained)
    del sys.modules["their_nets"]
    with pytest.raises(datastore.InputError, match="there is no module their_nets"):
        hpc.load(trained)
    monkeypatch.chdir(trained)
    if on_the_path:
        sys.path.insert(0, "")
    for reference in (".", "weights.safetensors", "checkpoints/step-1/ema.safetensors"):
        with pytest.raises(datastore.InputError, match="lies in the run folder"):
            hpc.load(reference)
    assert not (trained / "imported").exists()


def test_a_package_adds_a_method_by_an_entry_point(folder):
    with pytest.raises(datastore.InputError, match="choose from refiner, vtvfm, streaming, or write"):
        method("probe")
    record = folder / "their_package-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: their-package\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[eddyline.methods]\nprobe = tests.hpc.probe:METHOD\n")
    sys.path.append(str(folder))
    assert method("probe") is method("tests.hpc.probe:METHOD")
