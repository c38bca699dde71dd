"""Streaming on flow that is not the competition's: its units, its symmetries, and what --init fits again."""

import h5py
import numpy as np
import pytest

import hpc
from tests.commands import refusal, run, run_json
from tests.support import public

TINY = ["engine.precision=fp32", "engine.device=cpu", "train.validate_every=0"]


def converted(folder, velocity):
    """A store of one run, from (frame, y, x, u and v)."""
    folder.mkdir()
    with h5py.File(folder / "7000_0.h5", "w") as file:
        file["u"], file["v"] = velocity[..., 0], velocity[..., 1]
    run("data", "convert", folder / "7000_0.h5", folder / "store", "--dt", 0.0005)
    return folder / "store"


def trained(store, out, *settings):
    run("train", "streaming/smoke", "--store", store, "--out", out, *TINY, *settings)
    return out


def replayed(weights, *settings):
    return run_json("replay", weights, *settings)["rows"][0]["values"]


@pytest.fixture(scope="module")
def jets(tmp_path_factory):
    """A briefly trained model of the measured jet in m/s, and one in pixels a frame."""
    jet, folder = np.load(public("piv_jet/jet.npz")), tmp_path_factory.mktemp("jet")
    velocity = jet["mean"][::2, ::2] + np.tensordot(jet["coef"], jet["modes"][:, ::2, ::2].astype("f4"), 1)
    units = {"metres": 1.0, "pixels": 7.3}
    return [
        trained(converted(folder / n, velocity * u), folder / n / "run", "train.steps=40") for n, u in units.items()
    ]


def test_default_intervals_follow_the_scale_of_the_data(jets):
    metres, pixels = (replayed(weights) for weights in jets)
    assert 0.4 < metres["coverage"] == pytest.approx(pixels["coverage"], abs=0.01)
    assert metres["sps"] == pytest.approx(pixels["sps"], rel=0.01)
    assert replayed(jets[0], "sigma=0.0564")["coverage"] < 0.25


@pytest.mark.parametrize("adapter", ["calibrated", "e033"])
def test_a_stated_coverage_holds_on_the_jet_in_any_units(jets, adapter):
    for weights in jets:
        assert 0.87 < replayed(weights, "coverage=0.9", f"adapter={adapter}")["coverage"] < 0.93


def noise(seed=0):
    return np.random.default_rng(seed).standard_normal((200, 16, 24, 2), "f4")


@pytest.mark.parametrize("shear", [0, 1])
def test_only_a_symmetric_flow_is_mirrored(tmp_path, shear):
    velocity = noise()
    velocity[..., 0] += 3 + shear * np.linspace(0, 3, 16)[:, None]
    store, forecasts = converted(tmp_path / "flow", velocity), []
    for augment in ("true", "false"):
        weights = trained(store, tmp_path / augment, "train.steps=2", f"data.augment={augment}")
        forecasts.append(hpc.load(weights).stream().step(velocity[:20, ::2, ::2])[0])
    assert np.array_equal(*forecasts) == bool(shear)


def test_init_on_data_in_other_units_scales_the_network_to_them(tmp_path):
    velocity, fno = noise() + 2, ["model.kind=fno", "model.modes=[2,2,2]", "model.hidden=8", "train.steps=2"]
    parent, forecasts = trained(converted(tmp_path / "first", velocity), tmp_path / "parent", *fno), []
    for unit in (1, 1000):
        store = converted(tmp_path / f"in-{unit}", unit * velocity)
        child = trained(store, tmp_path / f"child-{unit}", *fno, "--init", parent)
        forecasts.append(hpc.load(child).stream().step(unit * velocity[:20, ::2, ::2])[0] / unit)
    np.testing.assert_allclose(*forecasts, atol=0.01)


def test_init_from_a_flow_without_a_mask_forecasts_the_zeros_of_one(tmp_path):
    velocity = noise() + 5
    parent = trained(converted(tmp_path / "whole", velocity), tmp_path / "parent", "train.steps=1")
    velocity[:, 4:8, 4:8] = 0
    child = trained(converted(tmp_path / "masked", velocity), tmp_path / "child", "train.steps=1", "--init", parent)
    forecast = hpc.load(child).stream().step(velocity[:20, ::2, ::2])[0]
    assert forecast[:, 2:4, 2:4].abs().max() < 0.1


@pytest.mark.parametrize("setting", ["model.width=1000000", "model.window=1000000000", "model.multipliers=[1,100000]"])
def test_an_absurd_streaming_network_gets_one_message(tmp_path, setting):
    store = converted(tmp_path / "flow", noise())
    message = refusal("train", "streaming/smoke", "--store", store, "--out", tmp_path / "run", setting, "--dry-run")
    assert setting.split("=")[0].removeprefix("model.") in message
