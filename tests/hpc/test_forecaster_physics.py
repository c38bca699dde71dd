"""What the forecaster fits: the solver prior, symmetries and the absence of divergence, in any units."""

import json
import os
import signal

import numpy as np
import pytest
import torch

import hpc
from datastore.common.errors import Stopped
from datastore.format.metadata import Axis, Channel, Trajectory, channel_by_name
from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.spectral import SpectralGrid
from hpc.forecasting import fitting, prior
from hpc.forecasting.fitted import SolverUnits, Symmetries
from hpc.forecasting.grid import Grid
from hpc.forecasting.solenoidal import project
from hpc.forecasting.symmetries import Augmenter, Move, grid_orientations
from tests.commands import run, run_json
from tests.hpc.forecasting import SHORT, TINY, prepared, smooth_noise, stored
from tests.support import ROOT, solenoidal

PLAIN_UNITS = SolverUnits(centres=[0] * 3, gains=[1] * 3, drift=[0] * 3, densities=[], solved=[])


@pytest.fixture(scope="module")
def flow(simulate):
    """30 frames of forced turbulence on 12³, solenoidal to rounding."""
    return simulate("fit", n=12, frames=30, spinup=1, dt=0.15, viscosity=0.03)


def fitted_to(store, *settings):
    return prepared(store, *TINY, "model.history=1", "model.horizon=2", *settings, recipe="refiner/spectral")[1]


@pytest.mark.parametrize(("shape", "count"), [((8, 8, 8), 48), ((6, 8, 8), 16), ((6, 8, 10), 8)])
def test_each_symmetry_maps_a_solution_and_its_vorticity_and_stress_to_another(shape, count):
    box = SpectralGrid(shape, [0.5] * 3)
    solver = NavierStokes(box, 0.05)
    channels = [channel_by_name(name, "cubes") for name in "uvwp"]
    channels += [Channel(name=f"omega_{axis}", role="axial", group="omega", axis=axis) for axis in "xyz"]
    channels += [Channel(name=axes, role="tensor", group="stress", axis=axes) for axes in ("xy", "xz", "yz")]

    def evolve(velocity):
        modes = box.forward(velocity) * box.resolved
        states = [(solver.fields(m), box.inverse(box.curl(m))) for m in (modes, solver.advance(modes, 0.1))]
        return torch.stack([torch.cat([f, curl, f[[0, 0, 1]] * f[[1, 2, 2]]]) for f, curl in states])

    solution = evolve(torch.from_numpy(solenoidal(1, shape, spacing=[0.5] * 3)[0, :3]))
    orientations = grid_orientations([Axis(name="", size=n, spacing=0.5, periodic=True) for n in shape], channels)
    assert len(orientations) == count and (solution[1] - solution[0]).abs().max() > 0.05
    mean, std = 0.5 + torch.rand(2, 10, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    symmetries = Symmetries(orientations=orientations, shifts=[True] * 3, centres=[0] * 10, units=[1] * 10)
    augmenter = Augmenter(symmetries, channels, (mean.numpy(), std.numpy()), torch.device("cpu"))
    for orientation in orientations:
        moved = augmenter.apply((solution - mean) / std, Move(orientation, (1, 5, 2))) * std + mean
        torch.testing.assert_close(evolve(moved[0, :3]), moved, atol=2e-4, rtol=0)


def orientations_of(store):
    found = fitted_to(store, "model.prior=false").fitted.symmetries
    return found.orientations, found.shifts


def plane_series(rate, frames=40, channels=3, size=24):
    """Short trajectories of random 2D fields that change at `rate(fields)`, as arguments for `stored`."""
    starts = smooth_noise((frames // 4, channels, size, size), 2)
    series = [starts]
    for _ in range(3):
        series.append(series[-1] + 0.1 * rate(series[-1] + 0.05 * rate(series[-1])))
    trajectories = [Trajectory(start=first, stop=first + 4) for first in range(0, frames, 4)]
    splits = {"train": [entry.frames for entry in trajectories]}
    return np.stack(series, 1).reshape(frames, channels, size, size), {"trajectories": trajectories, "splits": splits}


def slope(fields, axis):
    return (np.roll(fields, -1, axis) - np.roll(fields, 1, axis)) / 2


def advection(fields):
    return -fields[:, :1] * slope(fields, -1) - fields[:, 1:2] * slope(fields, -2)


@pytest.mark.parametrize(
    ("extra", "flips", "count"),
    [
        pytest.param(lambda q: 0, (True, True), 8, id="isotropic"),
        pytest.param(lambda q: -2 * slope(q, -1), (True, False), 2, id="mean flow along x"),
        pytest.param(lambda q: q[:, [2]] * np.array([0, 1, 0])[:, None, None], (False, True), 2, id="buoyancy along y"),
        pytest.param(lambda q: q[:, [1, 0, 2]] * np.array([1, -1, 0])[:, None, None], (True, True), 4, id="rotation"),
    ],
)
def test_only_the_orientations_that_the_flow_has_are_used(tmp_path, extra, flips, count):
    fields, runs = plane_series(lambda q: advection(q) + extra(q))
    found, shifts = orientations_of(stored(tmp_path / "s", fields.astype("f4"), "uvT", **runs))
    assert len(found) == count and shifts == [True, True]
    assert tuple(np.any([orientation.flips for orientation in found], 0)) == flips


@pytest.mark.parametrize(("profile", "count"), [(lambda y: 3 * (1 - y**2), 2), (lambda y: 3 * (y > 0.5), 1)])
def test_a_channel_is_reflected_only_if_its_mean_is_symmetric(tmp_path, profile, count):
    fields, runs = plane_series(lambda q: advection(q) - 2 * slope(q, -1))
    fields[:, 2] += profile(np.linspace(-1, 1, 24))[:, None]
    walls = [(True, True), (False, False)]
    found, shifts = orientations_of(stored(tmp_path / "s", fields, "uvT", periodic=[False, True], walls=walls, **runs))
    assert len(found) == count and shifts == [False, True]


def test_a_lasting_pattern_along_a_periodic_axis_is_not_shifted(tmp_path):
    fields, runs = plane_series(advection)
    fields[:, 2] += 2 * np.cos(np.arange(24) * np.pi / 6)[:, None]
    assert orientations_of(stored(tmp_path / "s", fields, "uvT", **runs))[1] == [False, True]


def test_vorticity_is_reflected_only_if_the_store_says_that_it_changes_sign(tmp_path):
    box = SpectralGrid((24, 24), [1, 1])

    def self_advection(vorticity):
        stream = box.inverse(box.forward(torch.from_numpy(vorticity)) * box.inverse_k2).numpy()
        return slope(stream, -1) * slope(vorticity, -2) - slope(stream, -2) * slope(vorticity, -1)

    fields, runs = plane_series(self_advection, channels=1)
    axial = {"q": Channel(name="q", role="axial", axis="z")}
    assert len(orientations_of(stored(tmp_path / "axial", fields, "q", described=axial, **runs))[0]) == 8
    rotations = orientations_of(stored(tmp_path / "scalar", fields, "q", **runs))[0]
    assert len(rotations) == 4 and not any((sum(turn.flips) + turn.order[0]) % 2 for turn in rotations)


def test_noise_shows_no_symmetry(tmp_path):
    noise = np.random.default_rng(0).standard_normal((20, 3, 16, 16), np.float32)
    noise[:, 2] = 1  # a channel that never changes is no evidence either
    assert len(orientations_of(stored(tmp_path / "s", noise, "uvT"))[0]) == 1


@pytest.mark.parametrize(("flow", "settings", "gain"), [("fit", {"spinup": 1}, 1), ("tgv", {"spinup": 2}, 0)])
def test_the_prior_learns_from_the_frames_whether_the_large_scales_are_forced(simulate, flow, settings, gain):
    store = simulate(flow, n=16, frames=16, viscosity=0.03, **settings)
    model = fitted_to(store, "model.horizon=5", "data.augment=false")
    assert model.closure[2].item() == pytest.approx(gain, abs=0.25)
    assert model.fitted.solver.gains == pytest.approx([1] * 3, abs=0.15)
    frames = torch.from_numpy(store.read(10, 16))
    forecast = model.priors(1, model.grid)[0].forecast(frames[:1], 5)[-1, :3]
    assert abs(forecast.square().sum() / frames[-1, :3].square().sum() - 1) < 0.03


def test_the_prior_keeps_its_small_scales_between_rounds():
    velocity = torch.from_numpy(solenoidal(1, (8, 9, 10))[0, :3])
    whole, rounds, fresh = (prior.Solver([0.7] * 3, 0.2, prior.Closure(0.01), PLAIN_UNITS, [0, 1, 2]) for _ in range(3))
    expected, middle = whole.solve(velocity, 4)[2:], rounds.solve(velocity, 2)[-1, :3]
    torch.testing.assert_close(rounds.solve(middle, 2), expected, atol=1e-4, rtol=0)
    assert (fresh.solve(middle, 2) - expected).abs().max() > 0.01


def test_the_prior_tells_a_moving_frame_from_an_offset_in_two_dimensions_with_a_falling_axis(tmp_path):
    box = SpectralGrid((32, 32))
    solver, modes = (
        NavierStokes(box, 0.02),
        box.project(box.forward(torch.from_numpy(smooth_noise((2, 32, 32), 2, 0, 3)))),
    )
    still = np.stack([solver.fields(modes := solver.advance(modes * box.resolved, 0.1)) for _ in range(12)])[:, :, ::-1]
    speed, y = 2 * np.pi / 32 / 0.1, -np.arange(32) * 2 * np.pi / 32
    offset = still + np.array([speed, 0, 0], "f4")[:, None, None]
    moving = np.stack([np.roll(frame, index, -1) for index, frame in enumerate(offset)])
    for name, fields, drift in (("offset", offset, 0), ("moving", moving, speed)):
        units = fitted_to(stored(tmp_path / name, fields, "uvp", dt=0.1, coordinates=[y, None])).fitted.solver
        assert units.drift == pytest.approx([drift, 0], abs=0.02) and units.gains == pytest.approx([1, -1], abs=0.03)
        assert units.densities[2] == pytest.approx(1, abs=0.06) and all(units.solved)


@pytest.mark.parametrize("seed", range(4))
def test_projection_removes_the_divergence_and_nothing_else_on_any_grid(seed):
    random = np.random.default_rng(seed)
    axes = []
    for size in random.integers(5, 12, 2 + seed % 2).tolist():
        kind = random.integers(3)
        points = tuple(np.cos(np.linspace(0, np.pi, size))) if kind == 2 else None
        axes.append(Axis(name="", size=size, spacing=2 / (size - 1), periodic=kind == 0, coordinates=points))
    grid = Grid(axes)
    field = torch.from_numpy(random.standard_normal((2, grid.dims, *grid.shape), np.float32))
    projected = project(field, grid)
    assert grid.divergence(projected).abs().max() < 1e-5 * grid.divergence(field).abs().max()
    assert abs(((field - projected) * projected).sum()) < 1e-5 * field.square().sum() < projected.square().sum()


def test_aliased_data_is_not_projected(flow, tmp_path):
    assert fitted_to(flow, "model.prior=false").fitted.solenoidal
    rough = flow.read() + 0.02 * np.random.default_rng(0).standard_normal(flow.shape, np.float32)
    assert fitted_to(stored(tmp_path / "s", rough), "model.prior=false").fitted.solenoidal is None


RECIPES = sorted(path.stem for path in (ROOT / "configs/refiner").glob("*.yaml"))
QUICK = (*TINY, *SHORT, "train.steps=2", "train.batch=1", "train.needs_init=false", "data.lead_in=null")
#: Adam would turn the rounding of a gradient near 0 into a whole step.
LEARNING = ("train.optimizer=sgd", "train.lr=0.3", "train.ema=0", "train.validate_every=2")


@pytest.fixture(scope="module")
def in_other_units(flow, tmp_path_factory):
    """For a seed: the flow in other units of each channel, of length and of time, with offsets; and the way back."""

    def make(seed):
        random = np.random.default_rng(seed)
        scale = 10 ** random.uniform(-4, 4, (4, 1, 1, 1))
        shift = scale * random.uniform(-5, 5, (4, 1, 1, 1))
        length, time = 10 ** random.uniform(-4, 4, 2)
        fields, spacing = (flow.read() * scale + shift).astype("f4"), [step * length for step in flow.spacing]
        store = stored(tmp_path_factory.mktemp("units") / "s", fields, dt=flow.dt * time, spacing=spacing)
        return store, lambda values: (values - shift) / scale

    return make


@pytest.mark.parametrize(("seed", "recipe"), list(enumerate(RECIPES)))
def test_no_recipe_depends_on_units_or_offsets(flow, in_other_units, tmp_path, seed, recipe):
    other, back = in_other_units(seed)
    forecasts, scores = [], []
    for store, out in ((flow, tmp_path / "a"), (other, tmp_path / "b")):
        run("train", f"refiner/{recipe}", "--store", store.path, "--out", out, *QUICK, *LEARNING)
        forecasts.append(hpc.load(out).forecast(store.read(24, 26)[None], 4).numpy())
        rows = run_json("evaluate", out)["rows"]
        found = {(i, k): v for i, row in enumerate(rows) for k, v in row["values"].items() if k.startswith("vrmse")}
        scores.append(found | json.loads((out / "validation.jsonl").read_text()) | {"seconds": 0})
    assert np.abs(forecasts[0] - flow.read(25, 26)).max() > 0.05
    np.testing.assert_allclose(back(forecasts[1]), forecasts[0], atol=2e-4)
    assert scores[1] == pytest.approx(scores[0], rel=1e-3)


def test_training_on_in_other_units_takes_the_new_stores_normalisation(flow, in_other_units, tmp_path):
    other, back = in_other_units(0)
    run("train", "refiner/default", "--store", flow.path, "--out", tmp_path / "a", *QUICK, *LEARNING)
    idle = ("train.steps=1", "train.lr=1e-12", "train.ema=0", "--init", tmp_path / "a", "--allow-mismatch")
    run("train", "refiner/default", "--store", other.path, "--out", tmp_path / "b", *QUICK, *idle)
    before = hpc.load(tmp_path / "a").forecast(flow.read(0, 2)[None])
    np.testing.assert_allclose(
        back(hpc.load(tmp_path / "b").forecast(other.read(0, 2)[None]).numpy()), before, atol=2e-4
    )


def test_training_on_where_the_solver_does_not_apply_corrects_persistence(flow, tmp_path):
    part = stored(tmp_path / "s", flow.read()[..., :9], dt=flow.dt, periodic=[True, True, False])
    run("train", "refiner/spectral", "--store", flow.path, "--out", tmp_path / "a", *QUICK, "train.validate_every=0")
    run("train", "refiner/spectral", "--store", part.path, "--out", tmp_path / "b", *QUICK, "--init", tmp_path / "a")
    rows = {row["labels"]["forecast"]: row["values"] for row in run_json("evaluate", tmp_path / "b")["rows"]}
    assert "solver" not in rows and rows["model"]["vrmse"] == pytest.approx(rows["persistence"]["vrmse"], rel=0.05)


def test_a_resumed_run_fits_nothing(flow, tmp_path, monkeypatch):
    train = ("train", "refiner/spectral", "--store", flow.path, "--out", tmp_path / "run", *QUICK)
    assert "Solver prior: viscosity" in run(*train, "train.validate_every=0").stderr
    before, solve, solves = hpc.load(tmp_path / "run"), prior.Solver.solve, []
    monkeypatch.delattr(fitting.Fitter, "fit")
    monkeypatch.setattr(prior.Solver, "solve", lambda *arguments: solves.append(1) or solve(*arguments))
    assert "Resuming from step 2" in run(*train, "train.validate_every=0", "train.steps=3").stderr
    after = hpc.load(tmp_path / "run")
    assert len(solves) == 1 and after.fitted == before.fitted and torch.equal(after.closure, before.closure)


@pytest.mark.parametrize("recipe", ["refiner/default", "refiner/spectral"])
def test_a_stop_signal_ends_the_solvers_fit_within_a_frame(flow, tmp_path, monkeypatch, recipe):
    advance, frames = NavierStokes.advance, []

    def signalling(*arguments):
        frames.append(1)
        if len(frames) == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return advance(*arguments)

    monkeypatch.setattr(NavierStokes, "advance", signalling)
    train = ("train", recipe, "--store", flow.path, "--out", tmp_path / "run", *QUICK)
    with pytest.raises(Stopped):
        run(*train)
    assert len(frames) == 3
    assert run_json(*train)["steps"] == 2
