"""A user's network and loss in the forecaster."""

import sys

import pytest
import torch

import datastore
import hpc
from tests.commands import refusal, run, run_json
from tests.hpc.forecasting import SHORT, prepared

NETWORKS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, out_channels, dims, size=1, extra=0):
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels + extra, size, padding="same")

    def forward(self, x):
        return self.conv(x)

class Fourier(nn.Module):
    def __init__(self, in_channels, out_channels, dims, modes):
        super().__init__()
        from neuralop.models import FNO
        self.fno = FNO((modes,) * dims, in_channels, out_channels, hidden_channels=4, n_layers=1)

    def forward(self, x):
        return self.fno(x)
"""
LOSSES = """
import torch

def spectral(forecast, truth):
    return torch.fft.rfftn(forecast - truth, dim=(-2, -1), norm="ortho").abs().mean()

def summed(forecast, truth):
    return (forecast - truth).square().mean((0, 3, 4, 5)).sum()

def each(forecast, truth):
    return forecast - truth
"""


@pytest.fixture
def train(turbulence, tmp_path, monkeypatch):
    """The start of a command, given in a folder that holds the user's modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(NETWORKS)
    (tmp_path / "my_losses.py").write_text(LOSSES)
    yield ("train", "refiner/smoke", "--store", turbulence, "--out", "run", *SHORT, "train.validate_every=0")
    for name in ("my_nets", "my_losses"):
        sys.modules.pop(name, None)


def test_a_users_network_and_loss_learn_and_the_loss_is_not_needed_afterwards(train, tmp_path):
    own = ("model.network=my_nets:Net", "model.options={size: 3}", "train.loss=my_losses:spectral")
    run(*train, *own, "refine.levels=0", "model.residual=true", "train.lr=0.003", "train.steps=25")
    (tmp_path / "my_losses.py").unlink()
    del sys.modules["my_losses"]
    model, persistence = run_json("evaluate", "run", "--rounds", 1)["rows"][:2]
    assert model["values"]["vrmse"] < 0.9 * persistence["values"]["vrmse"]
    assert hpc.load("run").net.conv.weight.shape == (8, 8, 3, 3, 3)


def test_with_levels_a_users_loss_judges_the_base_forecast_alone(train, turbulence):
    own = ("model.network=my_nets:Net", "train.batch=8", *SHORT)
    task, model = prepared(datastore.open(turbulence), *own, "train.loss=my_losses:summed")
    built_in, _ = prepared(datastore.open(turbulence), *own)
    batch = task.batch(1, range(8))
    assert set(batch["levels"]) == {0, 1, 2} and model.net.conv.in_channels == 8 + 8 + 1
    torch.testing.assert_close(task.loss(model, batch), built_in.loss(model, batch))


def test_neuraloperators_fno_trains_its_complex_weights_under_bf16(train, turbulence):
    pytest.importorskip("neuralop")
    own = ("model.network=my_nets:Fourier", "model.options={modes: 4}", "engine.precision=bf16", "train.keep=2")
    run(*train, *own, "train.steps=2", "train.checkpoint_every=1")
    before, after = (hpc.load(f"run:step-{step}") for step in (1, 2))
    first, second = ([p for p in model.parameters() if p.is_complex()] for model in (before, after))
    assert first and not torch.equal(first[0], second[0])
    assert after.forecast(datastore.open(turbulence).read(0, 2)[None], 3).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.network=my_nets:Net", "model.options={sise: 3}"], "'sise'"),
        (["model.network=my_nets:Net", "model.options={extra: 1}"], "(1, 9, 8, 8, 8)"),
        (["model.network=resnet"], "module:name"),
        (["model.options={size: 3}"], "your own network"),
        (["train.loss=my_losses:each"], "one real number"),
        (["train.loss=no_losses:spectral"], "no module no_losses"),
    ],
)
def test_a_plug_in_that_does_not_fit_is_refused(train, settings, message):
    assert message in refusal(*train, "train.batch=1", *settings)
