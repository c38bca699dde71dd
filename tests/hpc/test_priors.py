"""The priors that are chosen by measurement, and the cache of their forecasts."""

import numpy as np
import pytest
import torch

import hpc
from datastore.format.metadata import Channel
from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import SpectralGrid
from hpc.engine.task import Resources
from hpc.forecasting import fitting
from hpc.forecasting.assimilation import AssimilatingSolver
from hpc.forecasting.interpolation import Interpolator
from tests.commands import run
from tests.hpc.forecasting import SHORT, TINY, prepared, smooth_noise, stored

PLAIN = (*TINY, "model.history=3", "model.horizon=2", "data.augment=false")


@pytest.fixture(scope="module")
def strided(simulate):
    """Every third point of forced turbulence on 36³."""
    return simulate("fit", n=36, stride=3, frames=20, spinup=2, dt=0.15, viscosity=0.01)


def fitted_to(store, *settings, recipe="refiner/default"):
    return prepared(store, *PLAIN, *settings, recipe=recipe)[1]


def relative_errors(model, frames):
    """Of the prior alone over persistence, in each channel, for the last round of `frames`."""
    history, truth = torch.from_numpy(frames[-model.history - model.horizon :]).split([model.history, model.horizon])
    forecast = model.priors(1, model.grid)[0].forecast(history, model.horizon)
    ours, theirs = ((x - truth).transpose(0, 1).flatten(1).norm(dim=1) for x in (forecast, history[-1]))
    return (ours / theirs).numpy()


@pytest.mark.parametrize("periodic", [(True, True), (True, False), (False, False, False), (True, True, True)])
def test_interpolation_gives_a_solenoidal_flow_through_the_stored_points(periodic):
    dims = len(periodic)
    box = SpectralGrid([24] * dims, [1] * dims)
    flow = box.inverse(box.project(box.forward(torch.from_numpy(smooth_noise((dims, *box.shape), dims, length=2.5)))))
    shape = tuple(24 if wraps else 13 for wraps in periodic)
    known = flow[:, *map(slice, shape)]
    interpolator = Interpolator(shape, periodic, (1.0,) * dims, False, torch.device("cpu"))
    modes = interpolator.modes(known, 80)
    assert (interpolator.observed(modes) - known).norm() < 0.03 * known.norm()
    assert (interpolator.box.k * modes).sum(0).abs().max() < 1e-5 * modes.abs().max()


def test_the_solver_learns_the_scales_between_the_points_from_the_history(strided):
    model = fitted_to(strided)
    assert model.fitted.assimilation.channels == [0, 1, 2, 3] and model.fitted.lagrangian is None
    assert model.fitted.assimilation.carrier.gains == pytest.approx([1] * 3, abs=0.15)
    assert model.fitted.assimilation.steady
    frames, errors = torch.from_numpy(strided.read(13, 20)), []
    for history in (frames[:5], frames[4:5]):
        errors.append((model.priors(1, model.grid)[0].forecast(history, 2) - frames[5:])[:, :3].norm())
    assert errors[0] < 0.8 * errors[1]


def test_a_flow_that_decays_is_not_kept_steady(simulate):
    store = simulate("tgv", n=36, stride=3, frames=12, dt=0.5, viscosity=0.01, spinup=3)
    assert not fitted_to(store).fitted.assimilation.steady


def test_a_part_that_does_not_wrap_is_solved_alike_in_any_units(strided, tmp_path):
    fields, errors = strided.read()[..., :10, :9], []
    for scale in (1, 300):
        frames, spacing = fields * scale + scale, [step / scale for step in strided.spacing]
        store = stored(tmp_path / str(scale), frames, dt=0.15 * scale, periodic=[True, False, False], spacing=spacing)
        errors.append(relative_errors(fitted_to(store), frames))
    assert errors[0][:3].max() < 0.65 and errors[0][3] < 1
    np.testing.assert_allclose(errors[1], errors[0], rtol=1e-2)


def test_a_plane_flow_is_solved_from_its_vorticity(tmp_path):
    box = SpectralGrid((48, 48))
    equation = NavierStokes(box, 0.01)
    modes = box.project(box.forward(torch.from_numpy(smooth_noise((2, 48, 48), 2, length=4)))) * box.resolved
    frames = np.stack([box.inverse(box.curl(modes := equation.advance(modes, 0.1)))[:, ::2, ::2] for _ in range(16)])
    axial = {"q": Channel(name="q", role="axial", axis="z")}
    model = fitted_to(stored(tmp_path / "s", frames, "q", dt=0.1, described=axial))
    assert model.fitted.assimilation.carrier.gains == pytest.approx([1], abs=0.1)
    assert relative_errors(model, frames) < 0.3


def test_the_solver_takes_the_time_step_of_the_store_that_it_is_bound_to(strided, tmp_path):
    model, frames = fitted_to(strided), strided.read()[::2]
    unaware = relative_errors(model, frames)
    model.bind(stored(tmp_path / "s", frames, dt=2 * strided.dt))
    assert (relative_errors(model, frames) < 0.8 * unaware)[:3].all()


@pytest.mark.parametrize("periodic", [True, False])
def test_lagrangian_persistence_follows_a_stream_and_leaves_a_fixed_pattern_alone(tmp_path, periodic):
    pattern = smooth_noise((3, 20, 48), 2, length=2.5)
    frames = np.stack([np.roll(pattern, 2 * shift, -1) for shift in range(20)])
    frames[:, 2] = pattern[2] + 0.01 * np.random.default_rng(0).standard_normal(20)[:, None, None].cumsum(0)
    model = fitted_to(stored(tmp_path / "s", frames, "uvT", periodic=periodic), recipe="refiner/fast")
    errors = relative_errors(model, frames)
    assert model.fitted.prior_name == "lagrangian" and errors[:2].max() < 0.4
    assert errors[2] == pytest.approx(1, abs=1e-3)


def test_frames_that_nothing_carries_get_no_prior(tmp_path):
    steps = np.random.default_rng(0).standard_normal((24, 2, 16, 16), np.float32)
    model = fitted_to(stored(tmp_path / "s", steps.cumsum(0) + 30 * smooth_noise((2, 16, 16), 2), "uv"))
    assert model.fitted.prior_name is None and not model.has_prior


def test_training_through_rounds_sees_what_a_forecast_does(strided):
    task, model = prepared(strided, *PLAIN, "data.rounds=2", "evaluate.project='off'", recipe="refiner/default")
    batch = task.largest_batch(1)
    with torch.no_grad():
        context = task._example(model, batch).context
        in_training = model.physical(model.standard(model.regress(context), context))
    target = batch["samples"][0].target
    forecast = model.forecast(strided.read(target - 3, target)[None], 4)
    torch.testing.assert_close(in_training, forecast[:, 2:], atol=1e-4, rtol=0)


def test_a_window_is_solved_once_for_all_ranks_and_starts(strided, tmp_path, monkeypatch):
    out, solve, solves = tmp_path / "run", AssimilatingSolver.solve, []
    train = ("train", "refiner/default", "--store", strided.path, "--out", out, *PLAIN, "train.validate_every=0")
    run(*train, "train.steps=10")
    files = sorted(out.glob("cache/*/*.npy"))
    assert len(files) == 10
    whole = files[0].read_bytes()
    files[0].write_bytes(whole[:500])
    monkeypatch.delattr(fitting.Fitter, "fit")
    monkeypatch.setattr(AssimilatingSolver, "solve", lambda *arguments: solves.append(1) or solve(*arguments))
    run(*train, "train.steps=20")
    assert len(solves) == 1 and files[0].read_bytes() == whole


def test_another_fit_does_not_read_the_cached_forecasts(strided, tmp_path):
    task, model = prepared(strided, *PLAIN, recipe="refiner/default")
    for _ in range(2):
        task.prepare(model, Resources(torch.device("cpu"), 1 << 20, 1, tmp_path))
        batch = task.batch(0, range(1))
        assert "solved" not in batch
        task.loss(model, batch)
        assert "solved" in task.batch(0, range(1))
        model.fitted = model.fitted.model_copy(
            update={"assimilation": model.fitted.assimilation.model_copy(update={"viscosity": 1.0})}
        )


def test_weights_from_whole_frames_train_on_with_missing_values(tmp_path):
    fields = smooth_noise((40, 2, 12, 12), 2)
    stored(tmp_path / "whole", fields, "uv", periodic=False)
    fields[..., 3:5, 3:5] = np.nan
    stored(tmp_path / "gaps", fields, "uv", periodic=False)
    train = ("train", "refiner/smoke", *TINY, *SHORT, "train.steps=6", "train.batch=1", "train.validate_every=0")
    run(*train, "--store", tmp_path / "whole", "--out", tmp_path / "a")
    run(*train, "--store", tmp_path / "gaps", "--out", tmp_path / "b", "--init", tmp_path / "a")
    forecast = hpc.load(tmp_path / "b").forecast(fields[None, :2])
    np.testing.assert_array_equal(forecast[0].isnan(), np.isnan(fields[:2]))
