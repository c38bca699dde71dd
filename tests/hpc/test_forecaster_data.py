"""The forecaster on anyone's series: missing values, stretched grids, constant fields and parameters."""

import numpy as np
import pytest
import torch

import datastore
import hpc
from datastore.format.metadata import Channel, Trajectory
from hpc.forecasting import scores
from hpc.forecasting.masks import filled
from tests.commands import refusal, run, run_json
from tests.hpc.forecasting import SHORT, TINY, prepared, smooth_noise, stored
from tests.reference import refiner as plain
from tests.support import convert, save_cubes, solenoidal

HEIGHTS = np.cos(np.linspace(0, np.pi, 14))


def test_vrmse_is_the_wells():
    metrics = pytest.importorskip("the_well.benchmark.metrics.spatial")
    truth = torch.from_numpy(smooth_noise((3, 2, 9, 11, 7), 3)) + 4
    forecast, meta = truth + 0.1 * torch.randn_like(truth), type("Metadata", (), {"n_spatial_dims": 3})
    theirs = metrics.VRMSE.eval(forecast.movedim(1, -1), truth.movedim(1, -1), meta)
    np.testing.assert_allclose(
        scores.Errors.of(forecast, truth, torch.ones(2, 1, 1, 1)).vrmse, theirs.mean(0), rtol=1e-5
    )


@pytest.mark.parametrize("periodic", [(True, True, True), (False, True, False)])
def test_ssim_equals_the_literal_window(periodic):
    a, b = torch.from_numpy(solenoidal(1)[0, :2]) + 2
    expected = plain.ssim(a.double(), (a + 0.3 * b).double(), periodic)
    for valid in (None, torch.ones_like(a, dtype=torch.bool)):
        assert scores.ssim(a, a + 0.3 * b, periodic, valid).item() == pytest.approx(expected, abs=1e-5)


def test_a_gap_is_filled_from_its_neighbours():
    field = torch.arange(25.0).view(5, 5)
    holed = field.clone()
    holed[1, 1] = holed[3:, 3:] = torch.nan
    result = filled(holed, 2)
    assert result[1, 1] == field[1, 1] and result[3, 4] == 13.5 and result[4, 4] == 0 and result[0, 3] == 3


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    """Three runs of 20 frames in a walled, stretched channel, with a body, rejected vectors and a steady channel."""
    random, speeds = np.random.default_rng(0), (1, 2, 4)
    starts = smooth_noise((3, 4, 14, 16), 2)
    fields = np.stack([np.roll(s, speed * t, -1) for s, speed in zip(starts, speeds, strict=True) for t in range(20)])
    fields[:, 3] = 300
    fields[np.broadcast_to(random.random((60, 1, 14, 16)) < 0.05, fields.shape)] = np.nan
    fields[..., 5:8, 3:6] = np.nan
    trajectories = [
        Trajectory(start=20 * i, stop=20 * i + 20, parameters={"name": f"run{i}", "run": i, "re": 100 * speed})
        for i, speed in enumerate(speeds)
    ]
    described = {"trajectories": trajectories, "constants": [Channel(name="depth", unit="m")], "time_unit": "s"}
    grid = {"coordinates": [HEIGHTS, None], "walls": [(True, True), (False, False)], "spacing": [2 / 13, 0.25]}
    constants = smooth_noise((3, 1, 14, 16), 2, seed=1)
    path = tmp_path_factory.mktemp("channel") / "s"
    store = stored(path, fields, "uvTq", periodic=[False, True], constant_fields=constants, **described, **grid)
    run("data", "split", path, "--fractions", "0.5,0.2,0.3")
    return datastore.open(store.path)


@pytest.fixture(scope="module")
def trained(channel, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    settings = ("train.steps=4", "train.batch=2", "train.lr=0.02", "data.rounds=2", "train.validate_every=4")
    said = run("train", "refiner/default", "--store", channel.path, "--out", out, *TINY, *SHORT, *settings).stderr
    assert "given: the mask of missing values, depth, re, the spacing along y." in said
    return out


@pytest.mark.parametrize("settings", [["refine.levels=0"], ["refine.levels=0", "train.loss=mae"], ["train.batch=6"]])
def test_missing_cells_count_in_no_loss(channel, settings):
    task, model = prepared(channel, *SHORT, *settings)
    batch, outputs = task.batch(0, range(4)), []
    model.net.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    loss = task.loss(model, batch)["loss"]
    gradient = torch.autograd.grad(loss, outputs)[0].unflatten(1, (2, 4))
    assert loss.isfinite() and torch.equal(gradient == 0, batch["window"][:, 2:].isnan())


def test_scores_skip_missing_cells_and_use_the_real_coordinates(channel, trained):
    result = run_json("evaluate", trained, "--rounds", 1, "stride=100")
    model, *_, truth = (row["values"] for row in result["rows"])
    assert result["items"] == 3 and not any(name.startswith("band") for name in model) and model["rmse.q"] == 0
    errors, vrmse, divergences, loaded = [], [], [], hpc.load(trained)
    for index, entry in enumerate(channel.meta.trajectories):
        history, frames = np.split(channel.read(entry.start + 14, entry.start + 18), 2)
        conditions = torch.from_numpy(loaded._given_conditions(loaded.grid, entry.parameters, channel.constants(index)))
        forecast = next(loaded.rollout(torch.from_numpy(history)[None], conditions[None], None))[0].numpy()
        errors.append((forecast - frames)[:, 0])
        vrmse.append(np.sqrt(np.nanmean(errors[-1] ** 2, (1, 2)) / np.nanvar(frames[:, 0], (1, 2), ddof=1)))
        along_x = (np.roll(frames[:, 0], -1, -1) - np.roll(frames[:, 0], 1, -1)) / 0.5
        divergences.append(
            np.nanmean(np.abs(along_x + np.gradient(frames[:, 1], HEIGHTS, axis=1, edge_order=2)), (1, 2))
        )
    assert model["rmse.u"] == pytest.approx(np.sqrt(np.nanmean(np.square(errors))), rel=1e-4)
    assert model["vrmse.u"] == pytest.approx(np.mean(vrmse), rel=1e-4) and 0 < abs(model["ssim.u"]) < 1
    assert truth["div_mean"] == pytest.approx(np.mean(divergences), rel=1e-3)
    run("report", trained)
    assert "Missing cells are grey" in (trained / "report.html").read_text()


def test_a_forecast_needs_and_uses_its_conditions(channel, trained):
    model, history, depth = hpc.load(trained), channel.read(0, 2)[None], channel.constants(0)
    slow, fast = (model.forecast(history, parameters={"re": re}, constants=depth) for re in (100, 400))
    deeper = model.forecast(history, parameters={"re": 100}, constants=depth + 1)
    assert (slow - fast).nan_to_num().abs().max() > 1e-4 and (slow - deeper).nan_to_num().abs().max() > 1e-4
    assert np.array_equal(slow[0, -1].isnan(), np.isnan(history[0]).all(0))
    with pytest.raises(datastore.InputError, match="parameter re"):
        model.forecast(history, constants=depth)
    with pytest.raises(datastore.InputError, match="depth"):
        model.forecast(history, parameters={"re": 100})


def test_a_forecast_store_keeps_its_sources_description(channel, trained, tmp_path):
    run("forecast", trained, "--start", 30, "--steps", 5, "--out", tmp_path / "ahead")
    ahead, entry = datastore.open(tmp_path / "ahead"), channel.meta.trajectories[1]
    for name in ("kind", "channels", "constants", "axes", "masked", "dt", "time_unit"):
        assert getattr(ahead.meta, name) == getattr(channel.meta, name), name
    assert ahead.meta.trajectories[0].parameters == entry.parameters
    np.testing.assert_array_equal(ahead.constants(), channel.constants(1))
    expected = hpc.load(trained).forecast(
        channel.read(28, 30)[None], 5, parameters=entry.parameters, constants=channel.constants(1)
    )
    np.testing.assert_allclose(ahead.read(), expected[0], atol=1e-5)


def test_simulated_vorticity_is_forecast_without_its_tangent(simulate, tmp_path):
    store = simulate("ns2d", n=16, frames=80, per_run=8, spinup=1, interval=0.1)
    assert store.dt == 0.1 and store.split("val") == [range(56, 64), range(64, 68)] and len(store.trajectories) == 10
    run("train", "refiner/default", "--store", store.path, "--out", tmp_path / "run", *TINY, *SHORT, "train.steps=2")
    values = run_json("evaluate", tmp_path / "run")["rows"][0]["values"]
    assert values["vrmse"] == values["vrmse.snapshot"] and "band.low" in values
    run("forecast", tmp_path / "run", "--steps", 3, "--out", tmp_path / "ahead")
    assert datastore.open(tmp_path / "ahead").meta.channels == store.meta.channels[:1]
    of_another_field = hpc.load(tmp_path / "run").data.model_copy(update={"channels": ["temperature"]})
    with pytest.raises(datastore.InputError, match="temperature"):
        of_another_field.check(store, allow_mismatch=False)


def test_the_exact_zeros_of_realpdes_runs_are_missing_cells(wake):
    store = datastore.open(wake)
    task, model = prepared(store, *TINY, *SHORT, "data.crop=null")
    batch = task.batch(0, range(1))
    frames = store.read(batch["samples"][0].target - 2, batch["samples"][0].target + 2)
    assert (frames == 0).any() and np.array_equal(batch["window"][0].isnan(), frames == 0)
    assert np.array_equal(model.forecast(frames[None, :2])[0, 0].isnan(), (frames[:2] == 0).all(0))


def test_independent_items_are_refused(pictures, tmp_path):
    assert "time series" in refusal("train", "refiner/smoke", "--store", pictures, "--out", tmp_path / "run")


@pytest.mark.parametrize("options", [{}, {"crop": "1:,:,:7"}, {"channels": ["u", "v", "w"]}, {"channels": ["p"]}])
def test_every_ingredient_adapts_to_the_store(simulate, tmp_path, options):
    source = save_cubes(
        tmp_path / "in", simulate("fit", n=12, frames=16, spinup=0.5, dt=0.1).read(), 0.1 * np.arange(16)
    )
    store = convert(source, tmp_path / "s", axes="zyx", periodic="y" if "crop" in options else "xyz", **options)
    everything = ("data.rounds=2", "refine.levels=2", "refine.own_errors=true", "refine.noise=data", "train.batch=2")
    task, model = prepared(store, *TINY, *SHORT, *everything, recipe="refiner/spectral")
    notes, whole = " ".join(task.notes), "crop" not in options and len(store.channels) > 1
    assert model.has_prior == whole == ("prior is off" not in notes)
    assert ("off along z, x" in notes) == ("crop" in options)
    for step in range(3):
        assert task.loss(model, task.batch(step, range(2)))["loss"].isfinite()
    assert model.forecast(store.read(0, 2)[None], steps=7).shape == (1, 7, *store.shape[1:])
