"""The forecaster assumes no physics that its data lacks, and follows FlowRefiner's own code where it claims to."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import datastore
import hpc
from tests.commands import refusal, run, run_json
from tests.reference import refiner as plain

TINY = ("model.width=4", "model.multipliers=[1]", "model.blocks=1", "engine.precision=fp32", "train.warmup=0")
SHORT = ("model.history=2", "model.horizon=2")
#: The small test flows change so smoothly that a choice by measurement would take Lagrangian persistence.
SOLVER = (*SHORT, "model.prior=true")
#: One step that moves no weight.
IDLE = ("train.steps=1", "train.lr=1e-12", "train.validate_every=0")


def converted(folder, fields, dt=0.1, options=("--axes", "zyx", "--periodic", "xyz")):
    """A store of (frame, 4, z, y, x), by way of FlowRefiner's files."""
    (folder / "in").mkdir(parents=True)
    for index, frame in enumerate(fields):
        for name, cube in zip("uvwp", frame, strict=True):
            np.save(folder / "in" / f"{name}_{1 + index * dt:.3f}.npy", cube.astype("f4"))
    run("data", "convert", folder / "in", folder / "store", *options)
    return folder / "store"


def train(recipe, store, out, *settings):
    return run("train", recipe, "--store", store, "--out", out, *TINY, *settings).stderr


def first_round(*arguments):
    rows = run_json("evaluate", *arguments, "--rounds", 1)["rows"]
    return {row["labels"]["forecast"]: row["values"] for row in rows}


def simulated(path, viscosity, side=12):
    run("data", "simulate", "fit", path, f"n={side}", "frames=40", "spinup=1", "dt=0.1", f"viscosity={viscosity}")
    return path


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    """40 frames of 12³ that are solenoidal to rounding."""
    return simulated(tmp_path_factory.mktemp("resolved") / "store", 0.03)


@pytest.fixture(scope="module")
def corrected(tmp_path_factory, resolved):
    """The default recipe after a few steps on them."""
    out = tmp_path_factory.mktemp("corrected") / "run"
    train("refiner/default", resolved, out, *SOLVER, "train.steps=4", "train.lr=0.03", "train.validate_every=0")
    return out


def authors_checkpoint(path, ema=False, **config):
    """Saves a random network as FlowRefiner's code does."""

    def state(seed):
        torch.manual_seed(seed)
        found = {}
        for key, tensor in plain.PlainNet(4, (1, 2)).state_dict().items():
            key = re.sub(r"upsamples\.(\d)", lambda m: f"upsamples.{int(m[1]) + 1}.conv", key)
            key = re.sub(r"middle\.(\d)", lambda m: f"middle.res{int(m[1]) + 1}", key)
            found["model." + re.sub(r"(downsamples\.\d)", r"\1.conv", key)] = tensor + 0.05 * torch.randn(tensor.shape)
        return found

    saved = {"model_state_dict": state(0), "config": {"REFINER_STEPS": 0, "SIGMA_SCHEDULE": "fixed_range", **config}}
    torch.save(saved | ({"ema_shadow": state(1)} if ema else {}), path)
    return path


AS_IMPORTED = ("model.multipliers=[1,2]", "model.blocks=2", "refine.levels=0")


def test_training_on_from_imported_weights_keeps_their_axis_order(tmp_path, resolved):
    fields = datastore.open(resolved).read()
    store = converted(tmp_path, fields.transpose(0, 1, 4, 3, 2), options=("--axes", "xyz", "--periodic", "xyz"))
    run("import", authors_checkpoint(tmp_path / "best.pt"), "--out", tmp_path / "theirs", "--store", store)
    train("refiner/paper-fit", store, tmp_path / "ours", "--init", tmp_path / "theirs", *AS_IMPORTED, *IDLE)
    before, after = (hpc.load(tmp_path / n, precision="fp32").forecast(fields[None, :5]) for n in ("theirs", "ours"))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


def test_training_on_at_another_viscosity_fits_the_solver_again(tmp_path, corrected):
    store = simulated(tmp_path / "store", 0.3)
    train("refiner/default", store, tmp_path / "scratch", *SOLVER, *IDLE)
    train("refiner/default", store, tmp_path / "tuned", *SOLVER, *IDLE, "--init", corrected)
    scratch, tuned = (first_round(tmp_path / name)["solver"]["rmse"] for name in ("scratch", "tuned"))
    assert tuned == pytest.approx(scratch, rel=0.01)


def test_the_solver_takes_the_time_step_of_the_store_that_is_scored(tmp_path, resolved, corrected):
    store = converted(tmp_path, datastore.open(resolved).read()[::2], dt=0.2)
    scores = first_round(corrected, "--store", store, "--split", "all", "--allow-mismatch", "stride=8")
    assert scores["solver"]["rmse.u"] < 0.42 * scores["persistence"]["rmse.u"]


def test_a_network_trained_on_crops_forecasts_with_the_padding_that_it_learned(tmp_path, resolved):
    settings = ("model.periodic=true", "data.crop=8", "refine.levels=0", "train.steps=3", "train.lr=0.05")
    train("refiner/smoke", resolved, tmp_path / "run", *SHORT, *settings, "train.validate_every=0")
    model, history = hpc.load(tmp_path / "run"), datastore.open(resolved).read(0, 2)[None]
    torch.testing.assert_close(model.forecast(history), model.forecast(history, periodic=[False] * 3))


def test_pressure_in_pascals_is_forecast_as_well_as_pressure_over_density(tmp_path):
    resolved = simulated(tmp_path / "simulated", 0.03, side=16)
    fields = datastore.open(resolved).read()
    fields[:, 3] = 1000 * fields[:, 3] + 101325
    for name, store in (("kinematic", resolved), ("pascals", converted(tmp_path, fields))):
        train("refiner/default", store, tmp_path / name, *SHORT, *IDLE)
    kinematic, pascals = first_round(tmp_path / "kinematic"), first_round(tmp_path / "pascals")
    assert pascals["model"]["rmse.p"] < 0.5 * pascals["persistence"]["rmse.p"]
    assert next(iter(pascals["model"])) == "vrmse"
    assert pascals["model"]["vrmse"] == pytest.approx(kinematic["model"]["vrmse"], rel=0.01)


def test_a_channel_that_the_solver_cannot_forecast_is_left_to_persistence(tmp_path, resolved):
    fields = datastore.open(resolved).read()
    fields[:, 3] = np.roll(fields[:, 0], 5, -1)
    train("refiner/default", converted(tmp_path, fields), tmp_path / "run", *SOLVER, *IDLE)
    scores = first_round(tmp_path / "run")
    assert scores["solver"]["rmse.u"] < 0.5 * scores["persistence"]["rmse.u"]
    assert scores["solver"]["rmse.p"] == pytest.approx(scores["persistence"]["rmse.p"], rel=1e-3)


def test_augmentation_does_not_reverse_a_mean_flow(tmp_path, resolved):
    frozen = datastore.open(resolved).read(0, 1)[0] + np.array([3, 0, 0, 0]).reshape(4, 1, 1, 1)
    store = converted(tmp_path, np.stack([np.roll(frozen, shift, -1) for shift in range(30)]))
    settings = ("model.history=1", "model.horizon=1", "model.prior=false", "model.width=8", "train.validate_every=0")
    train("refiner/default", store, tmp_path / "run", *settings, "train.steps=80", "train.lr=0.02")
    scores = first_round(tmp_path / "run")
    assert scores["model"]["rmse"] < 0.5 * scores["persistence"]["rmse"]


def test_forecasts_are_solenoidal_where_the_training_data_is(corrected):
    scores = first_round(corrected)
    assert scores["model"]["div_max"] < 10 * scores["truth"]["div_max"] < 1e-3


def test_an_absurd_width_gets_one_message(tmp_path, resolved):
    train = ("train", "refiner/smoke", "--store", resolved, "--out", tmp_path / "run", "--dry-run")
    assert "model.width" in refusal(*train, "model.width=1000000")


@pytest.mark.parametrize("setting", ["model.blocks=1000000000", "model.horizon=1000000", "refine.substeps=1000000000"])
def test_an_absurd_count_is_refused_when_the_recipe_is_read(tmp_path, setting):
    """There is no store, so that a release which does not refuse it cannot go on to fill the memory."""
    message = refusal("train", "refiner/smoke", "--store", tmp_path / "none", "--out", tmp_path / "run", setting)
    assert setting.partition("=")[0] in message


def test_relative_scores_are_ratios_in_each_held_out_run(tmp_path, resolved):
    fields = datastore.open(resolved).read(0, 12) * np.array([1] * 6 + [0.5, 0.3, 0.2] + [0.1] * 3).reshape(
        -1, 1, 1, 1, 1
    )
    train("refiner/smoke", converted(tmp_path, fields), tmp_path / "run", *SHORT, *IDLE)
    found = first_round(tmp_path / "run", "--split", "all")["persistence"]
    frames = torch.from_numpy(fields).float()
    runs = [plain.metrics(frames[[t - 1, t - 1]], frames[t : t + 2]) for t in range(2, 11, 2)]
    for name in ("dE_pct", "rel_l2"):
        assert found[name] == pytest.approx(np.mean([scores[name] for scores in runs]), rel=1e-3)


def test_an_imported_network_sees_only_the_layers_that_it_was_trained_on(tmp_path, resolved):
    store = converted(tmp_path, datastore.open(resolved).read(0, 10)[:, :, :9], options=("--axes", "zyx"))
    run("import", authors_checkpoint(tmp_path / "a.pt", TOTAL_Z_LAYERS=8), "--out", tmp_path / "run", "--store", store)
    run("forecast", tmp_path / "run", "--steps", 1, "--out", tmp_path / "ahead")
    assert datastore.open(tmp_path / "ahead").shape == (1, 4, 8, 12, 12)


def test_a_shorter_history_is_scored_on_the_same_frames(tmp_path, resolved):
    store = converted(tmp_path, datastore.open(resolved).read(0, 30))
    windows = {"metadata": {"input_length": 5, "output_length": 5}, "splits": {"train": list(range(11))}}
    (tmp_path / "split.json").write_text(json.dumps(windows | {"test_sequences": [{"frame_range": [15, 30]}]}))
    run("data", "split", store, "--file", tmp_path / "split.json")
    results = []
    for history in (5, 2):
        train("refiner/paper-tgv", store, tmp_path / str(history), f"model.history={history}", *IDLE)
        results.append(run_json("evaluate", tmp_path / str(history), "levels=0"))
    assert not results[1]["in_sample"]
    long, short = (
        [r["values"]["rmse"] for r in x["rows"] if r["labels"]["forecast"] == "persistence"] for x in results
    )
    assert short == pytest.approx(long)


def validations(folder):
    return [json.loads(line) for line in (folder / "validation.jsonl").read_text().splitlines()]


def test_the_papers_recipe_validates_every_epoch(tmp_path, resolved):
    store = converted(tmp_path, datastore.open(resolved).read(0, 21))
    run("data", "split", store, "--fractions", f"{11 / 21},{10 / 21},0")
    train("refiner/paper-fit", store, tmp_path / "run", "train.epochs=3", "refine.levels=0")
    assert [line["step"] for line in validations(tmp_path / "run")] == [2, 4, 6]


def test_validation_is_free_of_units(tmp_path, resolved):
    fields = datastore.open(resolved).read()
    fields[:, 3] *= 1000
    for name, store in (("kinematic", resolved), ("pascals", converted(tmp_path, fields))):
        train("refiner/smoke", store, tmp_path / name, *SHORT, "train.steps=1", "train.batch=1")
    (kinematic,), (pascals,) = validations(tmp_path / "kinematic"), validations(tmp_path / "pascals")
    assert pascals | {"seconds": 0} == pytest.approx(kinematic | {"seconds": 0}, rel=1e-3)


def test_training_on_from_the_authors_latest_checkpoint_restores_its_average(tmp_path, resolved):
    latest = authors_checkpoint(tmp_path / "latest.pt", ema=True)
    run("import", latest, "--out", tmp_path / "theirs", "--store", resolved)
    train("refiner/paper-fit", resolved, tmp_path / "ours", "--init", tmp_path / "theirs", *AS_IMPORTED, *IDLE)
    saved, key = torch.load(latest), "model.final_conv.bias"
    expected = 0.995 * saved["ema_shadow"][key] + 0.005 * saved["model_state_dict"][key]
    torch.testing.assert_close(load_file(tmp_path / "ours/weights.safetensors")["net.final_conv.bias"], expected)


def test_imported_coloured_noise_has_the_authors_energy_on_the_nyquist_planes(tmp_path, resolved):
    config = {"REFINER_STEPS": 1, "ODE_STEPS": 1, "NOISE_TYPE": "kolmogorov", "SIGMA_MAX": 1.0}
    saved = torch.load(authors_checkpoint(tmp_path / "best.pt", **config))
    for name in ("weight", "bias"):  # a network that gives 0 forecasts the mean plus the noise
        saved["model_state_dict"][f"model.final_conv.{name}"].zero_()
    torch.save(saved, tmp_path / "best.pt")
    run("import", tmp_path / "best.pt", "--out", tmp_path / "run", "--store", resolved)
    noise = hpc.load(tmp_path / "run").forecast(np.zeros((1, 5, 4, 32, 32, 32))).numpy()
    energy = np.abs(np.fft.fftn(noise - noise.mean((3, 4, 5), keepdims=True), axes=(3, 4, 5))) ** 2
    inside = np.delete(np.delete(np.delete(energy, 16, 3), 16, 4), 16, 5)
    assert 1 - inside.sum() / energy.sum() == pytest.approx(0.5, abs=0.1)
