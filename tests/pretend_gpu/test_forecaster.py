"""The forecaster's fits, masks and conditions on the pretend GPU."""

import numpy as np
import pytest

from datastore.format.metadata import Channel
from datastore.physics.navier_stokes import NavierStokes
from hpc.engine.trainer import Trainer
from tests.commands import run, run_json
from tests.hpc.forecasting import SHORT, TINY, smooth_noise, stored


@pytest.fixture
def box(simulate):
    """Resolved turbulence, which gets the solver, the symmetries and the projection."""
    return simulate("fit", n=12, frames=28, spinup=1, dt=0.15, viscosity=0.03, device="cpu")


@pytest.fixture
def channel(tmp_path):
    """A stretched 2D channel with missing values and a constant field."""
    fields = np.stack([np.roll(smooth_noise((2, 9, 12), 2), shift, -1) for shift in range(28)])
    fields[..., 3:5, 2:4] = np.nan
    described = {"constants": [Channel(name="depth")], "coordinates": [np.linspace(0, 1, 9) ** 2, None]}
    depth = smooth_noise((1, 1, 9, 12), 2)
    return stored(tmp_path / "s", fields, "uv", periodic=[False, True], constant_fields=depth, **described)


@pytest.fixture
def part(simulate, tmp_path):
    """A part of a box of strided turbulence, which does not wrap along x."""
    box = simulate("fit", n=36, stride=3, frames=28, spinup=2, dt=0.2, viscosity=0.01, device="cpu")
    return stored(tmp_path / "s", box.read()[..., :10], dt=box.dt, periodic=[True, True, False])


REFINED = ("refine.levels=1", "refine.noise=power")
CASES = [("box", "spectral", REFINED), ("channel", "default", REFINED), ("part", "ensemble", ("evaluate.members=2",))]


@pytest.mark.parametrize(("data", "recipe", "more"), CASES)
def test_all_that_is_fitted_runs_on_the_device_and_a_step_waits_once(
    request, tmp_path, monkeypatch, card, data, recipe, more
):
    store, out = request.getfixturevalue(data), tmp_path / "run"
    step, advance, waits, solved_on = Trainer.train_step, NavierStokes.advance, [], set()

    def counted(trainer):
        card.syncs.clear()
        result = step(trainer)
        waits.append(sum(card.syncs.values()))
        return result

    def placed(equation, modes, *arguments):
        solved_on.add(modes.device.type)
        return advance(equation, modes, *arguments)

    monkeypatch.setattr(Trainer, "train_step", counted)
    monkeypatch.setattr(NavierStokes, "advance", placed)
    # With one window, the solver's forecast is known from the first step on, and later batches bring it along.
    run("data", "split", store.path, "--fractions", f"{4 / 28},{4 / 28},{20 / 28}")
    settings = (*more, "train.steps=8", "train.validate_every=8")
    run("train", f"refiner/{recipe}", "--store", store.path, "--out", out, *TINY, *SHORT, *settings)
    assert waits[-1] == 1 and solved_on == (set() if data == "channel" else {"cuda"})
    here, there = (
        run_json("evaluate", out, "--out", tmp_path / device, "--rounds", 1, "stride=99", f"engine.device={device}")
        for device in ("cuda", "cpu")
    )
    assert here["rows"][0]["values"] == pytest.approx(there["rows"][0]["values"], rel=2e-3, abs=1e-4)
    run("forecast", out, "--steps", 3, "--out", tmp_path / "ahead")
