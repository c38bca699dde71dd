"""The paper-size refiner against its plain form, on simulated data."""

import numpy as np
import torch

import datastore
from datastore.format.metadata import Axis
from hpc.engine.devices import autocast
from hpc.engine.run import read_lines
from hpc.forecasting import scores
from hpc.forecasting.grid import Grid
from hpc.nets.unet import UNet
from tests.bench.measure import benchmark, command, experiment, interleaved, ratio, row, seconds
from tests.bench.training import Tuned
from tests.reference import refiner as plain


def simulated(scratch, n, frames=16, dt=0.01):
    command("data", "simulate", "tgv", scratch / f"tgv{n}", f"n={n}", f"frames={frames}", f"dt={dt}")
    return datastore.open(scratch / f"tgv{n}")


def against_plain(store, least, *overrides):
    """Times a training step and a forecast, and gives the step's FLOP/s."""
    tuned = Tuned("refiner/paper-fit", store, *overrides)
    trainer = plain.PlainTrainer(plain.PlainNet().to(tuned.device))
    window = torch.from_numpy(store.read(0, 10)).to(tuned.device)
    history, target = window[:5].flatten(0, 1)[None], window[5:].flatten(0, 1)[None]
    times = interleaved(
        tuned.step, lambda: trainer.step(history, target, 1, [0.01, 0.001], 0.5, torch.randn_like(target))
    )
    ratio(f"paper-size training step at {store.space[0]}³, {tuned.dtype}", *times, least=least)
    rate = tuned.flops / times[0]
    tuned.model.compute_dtype = tuned.dtype
    times = interleaved(
        lambda: tuned.model.forecast(window[None, :5]).cpu(),
        lambda: plain.forecast(
            trainer.net, history, [0.01, 0.001], 2, torch.randn(2, *history.shape, device=tuned.device)
        ).cpu(),
        repeats=2,
    )
    ratio(f"paper-size forecast at {store.space[0]}³, K = 2, N = 2", *times, least=least and 3)
    tuned.close()
    return rate


@benchmark
def refiner(scratch):
    against_plain(simulated(scratch, 48), 3)


@benchmark
def refiner_metrics(scratch):
    forecast, truth = torch.randn(2, 5, 4, 128, 128, 128)
    grid = Grid([Axis(name=name, size=128, spacing=1.0, periodic=True) for name in "zyx"])

    def ours():
        scores.Errors.of(forecast, truth, torch.ones(4, 1, 1, 1))
        scores.mean_ssim(forecast, truth, grid.periodic, masked=False)
        scores.flow_scores(forecast[:, :3], truth[:, :3], grid, masked=False)

    ratio(
        "the paper's metrics on a 128³ round",
        interleaved(ours, repeats=1)[0],
        seconds(lambda: plain.metrics(forecast, truth)),
        10,
    )


@experiment
def full_cubes(scratch):
    store, run = simulated(scratch, 128).path, scratch / "run"
    _, peak = command("train", "refiner/paper-fit", "--store", store, "--out", run, "train.steps=2")
    row("paper-size training step at 128³", 1 / read_lines(run / "metrics.jsonl")[-1]["samples_per_s"], "s")
    row(
        "  peak memory",
        peak,
        "GiB",
        most=12,
        detail=next(line for line in (run / "train.log").open() if "global" in line)[21:-1],
    )
    taken, peak = command("forecast", run, "--steps", 5, "--out", scratch / "ahead")
    row("paper-size forecast at 128³, K = 2, N = 2, whole command", taken, "s")
    row("  peak memory", peak, "GiB", most=12)


@experiment
def refinement_precision(scratch):
    """Whether bf16 learns the refinement levels as fp32 does, on crops of the smooth early Taylor-Green vortex.

    From a cold start neither finds noise of 0.01 in a run this short (both stay at 1, the loss of guessing zero),
    which would show nothing. So the noise starts 100 times larger, and shrinks to the paper's by step 3,600 of 6,000.
    """
    frames = torch.from_numpy(simulated(scratch, 64, 30, 0.05).read())
    frames = (frames - frames.mean((0, 2, 3, 4), keepdim=True)) / frames.std((0, 2, 3, 4), keepdim=True)
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        net, random, losses = (
            UNet(8, 4, 3, width=16, multipliers=(1,), blocks=1),
            np.random.default_rng(0),
            {0: [], 1: [], 2: []},
        )
        optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6000)
        for step in range(6000):
            t, level, crop = (
                random.integers(29),
                random.choice([0, 1, 1, 2]),
                [slice(a, a + 10) for a in random.integers(54, size=3)],
            )
            history, target = frames[t : t + 2, None, :, *crop]
            sigma, noise = [0, 0.01, 0.001][level] * max(1, 100 ** (1 - step / 3600)), torch.randn_like(target)
            estimate = target + random.random() * sigma * noise if level else 0 * target
            with autocast(frames.device, dtype):
                output = net(torch.cat([estimate, history], 1), torch.tensor([500.0 * level]))
            loss = (output - (-noise if level else target)).square().mean()
            optimizer.zero_grad()
            (4 * loss).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
            optimizer.step()
            schedule.step()
            losses[level] += [loss.item()] * (step >= 5000)
        for level in (1, 2):
            row(f"loss of level {level} over the last 1,000 steps, {dtype}", np.mean(losses[level]), "")
