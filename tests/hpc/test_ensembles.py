"""Ensembles: their loss, their scores, and their members in Python and in the commands."""

import numpy as np
import pytest
import torch

import datastore
import hpc
from datastore import InputError
from hpc.forecasting.scores import ensemble_scores
from tests.commands import refusal, run, run_json
from tests.hpc.forecasting import TINY, stored

ONE_FRAME = ("model.history=1", "model.horizon=1")


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """A random walk in every cell, with steps of variance 1."""
    steps = np.random.default_rng(0).standard_normal((60, 1, 24, 24), np.float32)
    return stored(tmp_path_factory.mktemp("walk") / "s", steps.cumsum(0), "q")


@pytest.fixture(scope="module")
def trained(walk, tmp_path_factory):
    out = tmp_path_factory.mktemp("ensemble") / "run"
    settings = ("train.steps=100", "train.lr=0.03", "train.ema=0", "train.validate_every=100")
    run("train", "refiner/ensemble", "--store", walk.path, "--out", out, *TINY, *ONE_FRAME, *settings)
    return out


@pytest.mark.parametrize("count", [2, 5])
def test_the_scores_equal_their_definitions_and_skip_missing_cells(count):
    truth, *members = torch.randn(count + 1, 3, 2, 6, 7, generator=torch.Generator().manual_seed(count))
    truth[:, 0, :2] = torch.nan
    stack, found = torch.stack(members), ensemble_scores(members, truth)
    crps = (stack - truth).abs().mean(0) - (stack[:, None] - stack).abs().sum((0, 1)) / (2 * count * (count - 1))
    variance = stack.var(0) * (count + 1) / count + 0 * truth
    assert found["crps"] == pytest.approx(crps.nanmean((0, 2, 3)).tolist(), rel=1e-5)
    assert found["variance"] == pytest.approx(variance.nanmean((0, 2, 3)).tolist(), rel=1e-5)


def test_an_ensemble_learns_the_spread_of_a_random_walk(trained):
    rows = {(r["labels"]["round"], r["labels"]["forecast"]): r["values"] for r in run_json("evaluate", trained)["rows"]}
    for lead in (1, 3):
        assert rows[lead, "model"]["spread_over_error"] == pytest.approx(1, abs=0.15)
        assert rows[lead, "model"]["crps"] == pytest.approx(np.sqrt(lead / np.pi), rel=0.08)
        assert rows[lead, "member"]["rmse"] > 1.2 * rows[lead, "model"]["rmse"]
    run("report", trained)


def test_a_member_depends_on_its_seed_and_number_alone(trained, walk):
    model, history = hpc.load(trained), walk.read(0, 1)[None]
    three = model.forecast(history, 2, members=3)
    assert three.shape == (3, 1, 2, 1, 24, 24) and (three[1] - three[2]).std() > 1
    assert torch.equal(three[:2], model.forecast(history, 2, members=2))
    assert torch.equal(three[0], model.forecast(history, 2))
    assert not torch.equal(three[0], model.forecast(history, 2, seed=1))
    with pytest.raises(InputError, match="members"):
        model.forecast(history, members=0)


def test_parts_forecast_the_members_that_one_process_does(trained, tmp_path):
    forecast = ("forecast", trained, "--steps", 2, "--members", 3, "--out")
    run(*forecast, tmp_path / "whole")
    assert run_json(*forecast, tmp_path / "parts", "--part", "1/2")["missing"] == 2
    run(*forecast, tmp_path / "parts", "--part", "0/2")
    run("forecast", trained, "--steps", 2, "--members", 1, "--out", tmp_path / "one")
    whole, parts, one = (datastore.open(tmp_path / name) for name in ("whole", "parts", "one"))
    assert list(whole.trajectories) == [range(2), range(2, 4), range(4, 6)]
    np.testing.assert_array_equal(whole.read(), parts.read())
    np.testing.assert_array_equal(whole.read(0, 2), one.read())
    assert np.std(whole.read(2, 4) - one.read()) > 1 and not list(tmp_path.glob("*.parts"))


@pytest.mark.parametrize(
    ("setting", "message"), [("evaluate.members=4", "no noise"), ("train.loss=crps", "model.noise")]
)
def test_members_need_noise(walk, tmp_path, setting, message):
    assert message in refusal("train", "refiner/default", "--store", walk.path, "--out", tmp_path / "run", setting)
