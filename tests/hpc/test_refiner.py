"""The refiner against its plain form, and its physics."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import datastore
import hpc
from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import SpectralGrid, divergence
from hpc.engine.randomness import generator
from hpc.engine.task import FirstStart, Resources
from hpc.nets.blocks import Conv, Norm
from hpc.nets.unet import UNet
from hpc.refiner import metrics, prior
from hpc.refiner.config import Refinement
from hpc.refiner.noise import colour
from hpc.refiner.symmetry import Symmetries
from hpc.refiner.task import RefinerTask
from jobs.recipes import resolve
from tests.reference import refiner as plain
from tests.support import cli, cli_json, convert, refused, save_cubes, solenoidal


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape)
    return module


def prepared(store, *overrides, recompute="none"):
    task = RefinerTask(resolve("refiner/smoke", ["model.blocks=2", *overrides]), datastore.open(store))
    model = randomised(task.create(FirstStart()))
    task.prepare(model, Resources(torch.device("cpu"), 1 << 20, 1))
    task.set_recomputation(model, recompute)
    return task, model


def test_the_paper_size():
    with torch.device("meta"):
        net, reference = UNet(3, 40, 20, 64, (1, 2, 2, 4), 2), plain.PlainNet()
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            reference(*torch.empty(2, 1, 20, 128, 128, 128), torch.zeros(1))
    assert sum(p.numel() for p in net.parameters()) == 50_367_508
    assert (
        net.cost([128] * 3)[0] == pytest.approx(counter.get_total_flops(), rel=1e-4) == pytest.approx(11.3e12, rel=0.01)
    )


@pytest.mark.parametrize("recompute", ["none", "norms", "blocks"])
def test_loss_and_gradients_match_the_plain_form(turbulence, recompute):
    task, model = prepared(turbulence, "train.batch=8", recompute=recompute)
    reference = plain.PlainNet(8, (1, 2))
    reference.load_state_dict(model.net.state_dict())
    batch = task.batch(1, range(8))
    assert set(batch["level"].tolist()) == {0, 1, 2}
    ours, theirs = task.loss(model, batch)["loss"], 0
    for window, level, tau, noise in zip(*(batch[key] for key in ("window", "level", "tau", "noise")), strict=True):
        history, target, noise = (x.flatten(0, 1)[None] for x in (window[:5], window[5:], noise))
        theirs = theirs + plain.loss(reference, history, target, level.item(), [0.01, 0.001], tau, noise) / 8
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(model.net.get_parameter(name).grad, parameter.grad, rtol=1e-3, atol=1e-4)


def test_bf16_keeps_the_noise_of_the_finest_level():
    """σ = 0.001 is below bf16's spacing, so it must be filtered out of the input before anything is rounded."""
    net, seen = UNet(3, 1, 1, 4, (1,), 1), []
    net.image_proj.weight.data.zero_()[:, 0, 1, 1] = torch.tensor([-500.0, 1000, -500])
    net.down_blocks[0][0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0, :, :, 1:-1].float()))
    field = 1.3 + 0.001 * torch.randn(1, 1, 8, 8, 8)
    for mixed in (False, True):
        with torch.autocast("cpu", enabled=mixed):
            assert net(field, torch.zeros(1)).dtype == torch.float32
    assert 0 < (seen[1] - seen[0]).norm() < 0.01 * seen[0].norm()


def test_both_forms_of_the_norm_agree():
    norm, x = randomised(Norm(2, 6)), torch.randn(2, 6, 5, 4, 3).contiguous(memory_format=torch.channels_last_3d) + 3
    torch.testing.assert_close(F.gelu(norm.by_moments(x)), norm(x))
    assert norm.by_moments(x.bfloat16()).is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(("groups", "side"), [(1, 9), (8, 9), (8, 33)])
def test_the_norm_in_bf16_follows_fp32_and_spares_its_input(groups, side):
    norm, x = randomised(Norm(groups, 32)), torch.randn(3, 32, side, side).bfloat16()
    narrow, wide = x.contiguous(memory_format=torch.channels_last).requires_grad_(), x.float().requires_grad_()
    with torch.no_grad():
        inferred = norm(narrow)
    ours, exact = norm(narrow), norm(wide)
    (ours.sum() + exact.sum()).backward()
    assert torch.equal(narrow, x)
    for found, expected in ((inferred, exact), (ours, exact), (narrow.grad, wide.grad)):
        assert found.dtype == torch.bfloat16 and found.is_contiguous(memory_format=torch.channels_last)
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_compiled_norms_give_the_same_gradients(turbulence):
    found = []
    for setting in ("false", "true"):
        torch.manual_seed(0)
        task, model = prepared(turbulence, "model.multipliers=[1]", f"engine.compile={setting}", recompute="norms")
        task.loss(model, task.batch(0, range(1)))["loss"].backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("wrap", [(False, False, False), (True, True, True), (True, False, True), (False, True, False)])
def test_winograd_gives_the_plain_convolution_and_its_gradients(wrap):
    torch.manual_seed(0)
    conv, x = Conv(3, 16, 3).double(), torch.randn(2, 16, 14, 19, 17, dtype=torch.float64, requires_grad=True)
    conv.wrap, padded = wrap, x
    for axis, wraps in enumerate(wrap):
        padded = F.pad(padded, [int(side // 2 == 2 - axis) for side in range(6)], "circular" if wraps else "constant")
    outputs = conv(x), F.conv3d(padded, conv.weight, conv.bias)
    assert "Winograd" in outputs[0].grad_fn.name()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [x, *conv.parameters()]) for y in outputs))


def test_periodic_padding():
    conv, x = Conv(3, 2, 3), torch.randn(1, 2, 4, 5, 6, requires_grad=True)
    conv.wrap = (True, False, True)
    ours, theirs = (
        conv(x),
        F.conv3d(F.pad(x, (1, 1, 0, 0, 1, 1), "circular"), conv.weight, conv.bias, padding=(0, 1, 0)),
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs)))
    net, x = randomised(UNet(3, 2, 2, 4, (1, 2), 1)), torch.randn(1, 2, 8, 8, 8)
    net.set_wrap([True] * 3)
    shifted = net(x.roll((2, 4, 6), (2, 3, 4)), torch.zeros(1))
    torch.testing.assert_close(shifted, net(x, torch.zeros(1)).roll((2, 4, 6), (2, 3, 4)))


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
    assert "N = 3" in cli("import", tmp_path / "best.pt", "--out", tmp_path / "run", "--store", store.path).stderr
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
    cli("import", tmp_path / "best.pt", "--out", tmp_path / "bare", "--stats", tmp_path / "stats.npz")
    assert hpc.load(tmp_path / "bare").mean.flatten().tolist() == [1, 2, 3, 4]
    torch.save({"model_state_dict": state, "config": config | {"NOISE_TYPE": "pink"}}, tmp_path / "best.pt")
    assert "'pink'" in refused("import", tmp_path / "best.pt", "--out", tmp_path / "x", "--store", store.path)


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


@pytest.mark.parametrize(("shape", "orders"), [((12, 12, 12), 6), ((8, 12, 12), 2), ((8, 10, 12), 1)])
def test_each_symmetry_maps_a_solution_to_a_solution(shape, orders):
    box = SpectralGrid(shape, [0.5] * 3)
    solver, symmetries = NavierStokes(box, 0.05), Symmetries(shape, [0.5] * 3, [True] * 3, [0, 1, 2])

    def evolve(velocity):
        modes = box.forward(velocity) * box.resolved
        return torch.stack([solver.fields(modes), solver.fields(solver.advance(modes, 0.1))])

    solution = evolve(torch.from_numpy(solenoidal(1, shape, spacing=[0.5] * 3)[0, :3]))
    assert len(symmetries.orders) == orders and (solution[1] - solution[0]).abs().max() > 0.05
    for order in symmetries.orders:
        for flips in np.ndindex(2, 2, 2):
            moved = symmetries.apply(solution, [*order, *flips, 1, 5, 2])
            torch.testing.assert_close(evolve(moved[0, :3]), moved, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flow", "settings", "upkeep"), [("fit", {"spinup": 1}, 1), ("tgv", {"spinup": 2}, 0)])
def test_the_prior_learns_from_the_frames_whether_the_large_scales_are_kept_up(simulate, flow, settings, upkeep):
    store = simulate(flow, n=16, frames=12, viscosity=0.03, **settings)
    velocity = torch.from_numpy(store.read())[:, :3]
    closure, error = prior.fit_closure([velocity[:6]], store.spacing, store.dt)
    assert closure.upkeep[1] == pytest.approx(upkeep, abs=0.25) and error < 0.1
    forecast = prior.Solver(store.spacing, store.dt, closure).forecast(velocity[6], 5)[-1, :3]
    assert abs(forecast.square().sum() / velocity[-1].square().sum() - 1) < 0.03


def test_the_prior_keeps_its_small_scales_between_rounds():
    velocity, settings = torch.from_numpy(solenoidal(1, (8, 9, 10))[0, :3]), ([0.7] * 3, 0.2, prior.Closure(0.01))
    whole, solver = prior.Solver(*settings).forecast(velocity, 4), prior.Solver(*settings)
    middle = solver.forecast(velocity, 2)[-1, :3]
    torch.testing.assert_close(solver.forecast(middle, 2), whole[2:], atol=1e-4, rtol=0)
    assert (prior.Solver(*settings).forecast(middle, 2) - whole[2:]).abs().max() > 0.01


@pytest.mark.parametrize("periodic", [(True, True, True), (False, True, False)])
def test_ssim_equals_the_literal_window(periodic):
    a, b = torch.from_numpy(solenoidal(1)[0, :2]) + 2
    assert metrics.ssim(a, a + 0.3 * b, periodic) == pytest.approx(
        plain.ssim(a.double(), (a + 0.3 * b).double(), periodic), abs=1e-5
    )


def test_evaluate_forecast_and_report(turbulence, tmp_path):
    run, store = tmp_path / '<b>"run" $x', datastore.open(turbulence)
    cli("train", "refiner/smoke", "--store", turbulence, "--out", run, "engine.precision=fp32", "model.residual=true")
    result = cli_json("evaluate", run)
    assert not result["in_sample"] and result["items"] == 1 and "2 of the 3 rounds" in result["notes"][0]
    cli("forecast", run, "--start", 90, "--steps", 13, "--out", tmp_path / "ahead")
    other = ("forecast", run, "--start", 90, "--steps", 13, "--out", tmp_path / "ahead", "engine.precision=bf16")
    assert "already holds a store" in refused(*other)
    ahead = datastore.open(tmp_path / "ahead")
    np.testing.assert_allclose(ahead.per_frame("time")[:10], store.per_frame("time")[90:])
    forecast, truth = torch.from_numpy(ahead.read(5, 10)), torch.from_numpy(store.read(95, 100))
    rows = {row["labels"]["forecast"]: row["values"] for row in result["rows"] if row["labels"]["round"] == 2}
    for name, frames in (("model", forecast), ("persistence", torch.from_numpy(store.read(89, 90)).expand_as(truth))):
        expected = plain.metrics(frames, truth)
        assert {key: rows[name][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert rows["truth"]["div_mean"] == pytest.approx(plain.metrics(truth, truth)["div_mean"], rel=1e-4)
    assert rows["model"]["rmse.p"] == pytest.approx((forecast - truth)[:, 3].square().mean().sqrt().item(), rel=1e-4)
    long = cli_json("evaluate", run, "--split", "train", "--rounds", 4, "stride=20", "project=end")
    assert long["in_sample"] and long["rows"][0]["values"]["div_mean"] < 1e-3 * rows["model"]["div_mean"]
    page = (run / "report.html").read_text() if cli("report", run) else ""
    assert page.count("data:image/png") == 9 and page.count("data:image/gif") == 1 and "In-sample" in page
    assert "<b>" not in page and "http" not in re.sub('src="[^"]*"', "", page)


@pytest.mark.parametrize("options", [{}, {"crop": "1:,:,:7"}, {"channels": ["u", "v", "w"]}, {"channels": ["p"]}])
def test_every_ingredient_adapts_to_the_store(simulate, tmp_path, options):
    source = save_cubes(tmp_path / "in", simulate("fit", n=12, frames=24, spinup=0.5).read(), 0.04 * np.arange(24))
    store = convert(source, tmp_path / "s", axes="zyx", periodic="y" if "crop" in options else "xyz", **options)
    everything = [
        "model.residual=true",
        "model.periodic=true",
        "model.prior=true",
        "data.augment=true",
        "data.rounds=2",
        "data.crop=null",
    ]
    task, model = prepared(store.path, *everything, "refine.own_errors=true", "refine.noise=data", "model.history=2")
    notes, whole = " ".join(task.notes), "crop" not in options and len(store.channels) > 1
    assert model.has_prior == whole == ("prior is off" not in notes)
    assert ("off along z, x" in notes) == ("crop" in options) and ("Augmentation is off" in notes) == (
        store.channels == ["p"]
    )
    for step in range(3):
        assert task.loss(model, task.batch(step, range(4)))["loss"].isfinite()
    assert model.forecast(store.read(0, 2)[None], steps=7).shape == (1, 7, *store.shape[1:])
