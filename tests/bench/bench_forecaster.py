"""What our own forecasters cost beside the paper's plain form, on simulated turbulence."""

import numpy as np
import torch

import eddyline
from tests.bench.measure import benchmark, command, experiment, interleaved, ratio, row, seconds
from tests.bench.training import Tuned
from tests.reference import refiner as plain


def simulated(scratch, n):
    """One window of n³: copies, side by side, of forced turbulence at every third point of 96³.

    Its RMS velocity covers a tenth of a cell in a frame, as in docs/accuracy.md. The solver's cost grows with that.
    """
    settings = ("n=96", "stride=3", "viscosity=0.0035", "frames=10", "spinup=0.6", "dt=0.03")
    command("data", "simulate", "fit", scratch / "small", *settings)
    small = eddyline.open(scratch / "small")
    frames = np.tile(small.read(), [n // small.space[0]] * 3)
    grid = {"dt": small.dt, "spacing": str(small.spacing[0]), "periodic": "xyz"}
    eddyline.convert(frames, scratch / "tiled", dims="t,c,z,y,x", names="u,v,w,p", **grid)
    command("data", "split", scratch / "tiled", "--fractions", "1,0,0")
    return eddyline.open(scratch / "tiled")


def step_and_forecast(recipe, store, history):
    """The seconds of a training step whose prior is known, as in every epoch but the first, and of one round."""
    tuned = Tuned(recipe, store)
    step = interleaved(tuned.step, warm=2)[0]
    tuned.close()
    tuned.model.compute_dtype = tuned.dtype
    return step, interleaved(lambda: tuned.model.forecast(history).cpu(), repeats=2)[0], tuned.model.fitted.prior_name


@benchmark
def forecaster(scratch):
    store = simulated(scratch, 64)
    window = torch.from_numpy(store.read())
    step, forecast, prior = step_and_forecast("refiner/default", store, window[None, :5])
    _, fast, fast_prior = step_and_forecast("refiner/fast", store, window[None, :5])
    trainer, sigmas = plain.PlainTrainer(plain.PlainNet()), [0.01, 0.001]
    history, target = window[:5].flatten(0, 1)[None], window[5:].flatten(0, 1)[None]
    # The plain form is slow enough to be timed once, after a pass that has made its buffers and kernels.
    plain_step = interleaved(lambda: trainer.step(history, target, 1, sigmas, 0.5, torch.randn_like(target)), repeats=1)
    plain_forecast = seconds(lambda: plain.forecast(trainer.net, history, sigmas, 2, torch.randn(2, *history.shape)))
    ratio("refiner/default's training step at 64³", step, plain_step[0], least=20)
    ratio(f"refiner/default's round at 64³, prior: {prior}", forecast, plain_forecast, least=8)
    ratio(f"refiner/fast's round at 64³, prior: {fast_prior}", fast, plain_forecast, least=50)


@experiment
def forecaster_memory(scratch):
    """The peak of a whole command, with its fit. `default`'s solver has 256³ points, and takes long to fit."""
    store, limits = simulated(scratch, 128).path, ("train.steps=2", "engine.recompute=blocks", "engine.cache_gb=0")
    _, peak = command("train", "refiner/fast", "--store", store, "--out", scratch / "run", *limits)
    row("refiner/fast's training at 128³ with recomputation", peak, "GiB", most=4)
