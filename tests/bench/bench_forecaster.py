"""What our own forecasters cost beside the paper's plain form, on simulated turbulence."""

import torch

import datastore
from tests.bench.measure import benchmark, command, experiment, interleaved, ratio, row, seconds
from tests.bench.training import Tuned
from tests.reference import refiner as plain


def simulated(scratch, n):
    """One window of forced turbulence, whose fastest point crosses about a third of a cell in a frame."""
    store = scratch / f"fit{n}"
    command("data", "simulate", "fit", store, f"n={n}", "frames=10", "spinup=0.2", f"dt={0.8 / n}")
    command("data", "split", store, "--fractions", "1,0,0")
    return datastore.open(store)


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
    assert (prior, fast_prior) == ("solver", "lagrangian")
    trainer, sigmas = plain.PlainTrainer(plain.PlainNet()), [0.01, 0.001]
    history, target = window[:5].flatten(0, 1)[None], window[5:].flatten(0, 1)[None]
    # The plain form is slow enough to be timed once, after a pass that has made its buffers and kernels.
    plain_step = interleaved(lambda: trainer.step(history, target, 1, sigmas, 0.5, torch.randn_like(target)), repeats=1)
    plain_forecast = seconds(lambda: plain.forecast(trainer.net, history, sigmas, 2, torch.randn(2, *history.shape)))
    ratio("refiner/default's training step at 64³", step, plain_step[0], least=20)
    ratio("refiner/default's forecast of a round at 64³", forecast, plain_forecast, least=8)
    ratio("refiner/fast's forecast of a round at 64³", fast, plain_forecast, least=50)


@experiment
def forecaster_memory(scratch):
    """The peak of a whole command, with its fit. `default`'s solver has 256³ points, and takes long to fit."""
    store, limits = simulated(scratch, 128).path, ("train.steps=2", "engine.recompute=blocks", "engine.cache_gb=0")
    _, peak = command("train", "refiner/fast", "--store", store, "--out", scratch / "run", *limits)
    row("refiner/fast's training at 128³ with recomputation", peak, "GiB", most=4)
