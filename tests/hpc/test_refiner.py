"""The refiner against its plain form."""

import math
import re

import numpy as np
import pytest
import torch

import datastore
import hpc
from datastore.physics.spectral import SpectralGrid, divergence
from hpc.engine.randomness import generator
from hpc.refiner.config import Refinement
from hpc.refiner.noise import colour
from tests.commands import refusal, run, run_json
from tests.hpc.forecasting import SHORT, TINY, prepared, randomised
from tests.reference import refiner as plain
from tests.support import ROOT, convert, save_cubes, solenoidal


@pytest.mark.parametrize("recompute", ["none", "norms", "blocks"])
def test_loss_and_gradients_match_the_plain_form(turbulence, recompute):
    task, model = prepared(datastore.open(turbulence), "model.blocks=2", "train.batch=8")
    task.set_recomputation(model, recompute)
    reference = plain.PlainNet(8, (1, 2))
    reference.load_state_dict(model.net.state_dict())
    batch = task.batch(1, range(8))
    assert set(batch["levels"]) == {0, 1, 2}
    ours, theirs = task.loss(model, batch)["loss"], 0
    noises = task.white_noise(batch, batch["window"][:, 5:])
    for window, level, tau, noise in zip(batch["window"], batch["levels"], batch["tau"], noises, strict=True):
        history, target, noise = (x.flatten(0, 1)[None] for x in (window[:5], window[5:], noise))
        theirs = theirs + plain.loss(reference, history, target, level, [0.01, 0.001], tau, noise) / 8
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(model.net.get_parameter(name).grad, parameter.grad, rtol=1e-3, atol=1e-4)


def test_compiled_norms_give_the_same_gradients(turbulence):
    found = []
    for setting in ("false", "true"):
        torch.manual_seed(0)
        task, model = prepared(datastore.open(turbulence), "model.multipliers=[1]", f"engine.compile={setting}")
        task.set_recomputation(model, "norms")
        task.loss(model, task.batch(0, range(1)))["loss"].backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_every_weight_learns_in_bf16_after_passes_without_gradients(turbulence):
    task, model = prepared(datastore.open(turbulence), *SHORT, "data.rounds=2", "refine.own_errors=true")
    with torch.autocast("cpu"):
        loss = task.loss(model, task.largest_batch(1))["loss"]
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_an_authors_checkpoint_forecasts_as_the_plain_network(tmp_path):
    fields = solenoidal(12, (9, 14, 11))  # odd and unequal sides
    in_files = fields.transpose(0, 1, 4, 2, 3)
    store = convert(save_cubes(tmp_path / "in", in_files), tmp_path / "s", axes="xzy")
    reference, state = randomised(plain.PlainNet(8, (1, 2, 2))), {}
    for key, tensor in reference.state_dict().items():
        key = re.sub(r"upsamples\.(\d)", lambda m: f"upsamples.{int(m[1]) + 1}.conv", key)
        key = re.sub(r"middle\.(\d)", lambda m: f"middle.res{int(m[1]) + 1}", key)
        state["model." + re.sub(r"(downsamples\.\d)", r"\1.conv", key)] = tensor
    config = {"REFINER_STEPS": 2, "SIGMA_SCHEDULE": "fixed_range", "ODE_STEPS": 3, "SIGMA_MAX": 0.3, "SIGMA_MIN": None}
    torch.save({"model_state_dict": state, "config": config}, tmp_path / "best.pt")
    assert "N = 3" in run("import", tmp_path / "best.pt", "--out", tmp_path / "run", "--store", store.path).stderr
    mean, std = (torch.from_numpy(x).view(4, 1, 1, 1) for x in store.statistics())
    history = ((torch.from_numpy(in_files[:5]) - mean) / std).flatten(0, 1)[None]
    for levels in (2, 1):  # fewer levels keep the trained embedding and σ
        random = generator(0, "forecast")
        noises = [
            torch.from_numpy(random.standard_normal((1, 20, 9, 14, 11), "f4")).permute(0, 1, 4, 2, 3) for _ in range(2)
        ]
        expected = plain.forecast(reference, history, [0.3, 0.001 if levels == 2 else 0], 3, noises)
        model = hpc.load(tmp_path / "run", precision="fp32", device="cpu")
        model.recipe.evaluate.levels = levels
        ours = model.forecast(fields[None, :5]).permute(0, 1, 2, 5, 3, 4)
        torch.testing.assert_close(ours, expected.unflatten(1, (5, 4)) * std + mean, atol=1e-4, rtol=1e-4)
    np.savez(tmp_path / "stats.npz", mean=[4, 3, 2, 1], std=[1, 1, 1, 1], indicators=list("pwvu"))
    run("import", tmp_path / "best.pt", "--out", tmp_path / "bare", "--stats", tmp_path / "stats.npz")
    assert hpc.load(tmp_path / "bare").mean.flatten().tolist() == [1, 2, 3, 4]
    torch.save({"model_state_dict": state, "config": config | {"NOISE_TYPE": "pink"}}, tmp_path / "best.pt")
    assert "'pink'" in refusal("import", tmp_path / "best.pt", "--out", tmp_path / "x", "--store", store.path)


def test_schedules():
    assert Refinement(levels=3).sigmas() == pytest.approx([0.01, 10**-2.5, 0.001]) and Refinement(
        levels=1
    ).sigmas() == [0.01]
    assert (
        Refinement(levels=1, schedule="ddpm").sigmas()
        == Refinement(levels=1, schedule="linear").sigmas()
        == pytest.approx([4e-7**0.5])
    )
    assert Refinement(levels=2, schedule="ddpm_large").sigmas() == pytest.approx([math.sqrt(1 - 0.99 * 0.9), 0.1])
    first, middle, last = Refinement(levels=3, schedule="linear").sigmas()
    assert middle == pytest.approx((first + last) / 2) and Refinement(levels=0).sigmas() == []
    assert Refinement().level_odds() == [0.5, 0.25, 0.25] and Refinement(schedule="ddpm").level_odds() == [1 / 3] * 3


K = torch.arange(1.0, 17)
PRIORS = [
    ({"noise": "white"}, K**2),
    ({"noise": "power"}, K ** (-5 / 3)),
    ({"noise": "power", "beta": -4}, K**4),
    ({"noise": "power", "beta": None}, K**-3),
    ({"noise": "data"}, K**-3),
    ({"noise": "von_karman"}, K**4 / (1 + (K / 4) ** 2) ** (17 / 6)),
]


@pytest.mark.parametrize(("settings", "expected"), PRIORS)
@pytest.mark.parametrize("solenoid", [False, True])
def test_each_noise_prior_has_its_spectrum_and_unit_variance(settings, expected, solenoid):
    box, white = SpectralGrid((32,) * 3), torch.randn(40, 4, 32, 32, 32, generator=torch.Generator().manual_seed(0))
    noise = colour(white, Refinement(**settings, divergence_free=solenoid), box, torch.stack([K, K**-3]), [0, 1, 2])
    assert noise[:, :3].var() == pytest.approx(1, abs=0.05) and noise.mean().abs() < 0.01
    ratio = (box.shell_energy(box.forward(noise[:, :3].flatten(0, 1)))[1:17] / expected)[3:15]
    assert ratio.max() / ratio.min() < 1.35  # a shell's count of modes is only roughly 4πk²
    if solenoid:
        assert divergence(noise[0, :3], [2 * math.pi / 32] * 3, [True] * 3).abs().max() < 1e-3
        assert torch.equal(noise[:, 3], white[:, 3])


def test_evaluate_forecast_and_report(turbulence, tmp_path):
    folder, store = tmp_path / '<b>"run" $x', datastore.open(turbulence)
    run(
        "train", "refiner/smoke", "--store", turbulence, "--out", folder, "engine.precision=fp32", "model.residual=true"
    )
    result = run_json("evaluate", folder)
    assert not result["in_sample"] and result["items"] == 1 and "2 of the 3 rounds" in result["notes"][0]
    run("forecast", folder, "--start", 90, "--steps", 13, "--out", tmp_path / "ahead")
    other = ("forecast", folder, "--start", 90, "--steps", 13, "--out", tmp_path / "ahead", "engine.precision=bf16")
    assert "already holds a store" in refusal(*other)
    ahead = datastore.open(tmp_path / "ahead")
    np.testing.assert_allclose(ahead.per_frame("time")[:10], store.per_frame("time")[90:])
    forecast, truth = torch.from_numpy(ahead.read(5, 10)), torch.from_numpy(store.read(95, 100))
    rows = {row["labels"]["forecast"]: row["values"] for row in result["rows"] if row["labels"]["round"] == 2}
    for name, frames in (("model", forecast), ("persistence", torch.from_numpy(store.read(89, 90)).expand_as(truth))):
        expected = plain.metrics(frames, truth)
        assert {key: rows[name][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert rows["truth"]["div_mean"] == pytest.approx(plain.metrics(truth, truth)["div_mean"], rel=1e-4)
    assert rows["model"]["rmse.p"] == pytest.approx((forecast - truth)[:, 3].square().mean().sqrt().item(), rel=1e-4)
    long = run_json("evaluate", folder, "--split", "train", "--rounds", 4, "stride=20", "project=end")
    assert long["in_sample"] and long["rows"][0]["values"]["div_mean"] < 1e-3 * rows["model"]["div_mean"]
    page = (folder / "report.html").read_text() if run("report", folder) else ""
    assert page.count("data:image/png") == 9 and page.count("data:image/gif") == 1 and "In-sample" in page
    assert "<b>" not in page and "http" not in re.sub('src="[^"]*"', "", page)


def test_the_migration_pages_options_give_the_authors_scores(tmp_path, turbulence):
    """They take any files for a periodic 2π cube in (z, y, x) order. These are transposed, and do not wrap."""
    fields = datastore.open(turbulence).read(0, 10)[:, :, 1:, 1:, 1:].transpose(0, 1, 4, 3, 2).copy()
    options = re.search(r"data convert \S+ \S+ (--axes [^#\n]*)", (ROOT / "docs/migrating.md").read_text())[1]
    run("data", "convert", save_cubes(tmp_path / "in", fields), tmp_path / "s", *options.split())
    run("train", "refiner/smoke", "--store", tmp_path / "s", "--out", tmp_path / "run", *TINY, *SHORT, "train.steps=1")
    found = run_json("evaluate", tmp_path / "run", "--split", "all", "--rounds", 1, "stride=100")["rows"][1]["values"]
    expected = plain.metrics(torch.from_numpy(fields[[1, 1]]), torch.from_numpy(fields[2:4]))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
