"""Small stores and tasks for the forecaster's tests."""

import numpy as np
import torch

import datastore
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.source import Layout
from hpc.engine.task import FirstStart, Resources
from hpc.refiner.task import RefinerTask
from jobs.recipes import resolve

TINY = ("model.width=4", "model.multipliers=[1]", "model.blocks=1", "engine.precision=fp32", "train.warmup=0")
SHORT = ("model.history=2", "model.horizon=2")


def stored(path, fields, channels="uvwp", dt=0.04, periodic=True, constant_fields=None, **described):
    """A store of (frame, channel, *space). `periodic` is one value, or one per axis. The rest is as in Layout."""
    space = fields.shape[2:]
    layout = Layout("test", "cubes" if len(space) == 3 else "runs", len(fields), list(channels), space, **described)
    wraps = np.broadcast_to(periodic, len(space))
    layout.periods = [n if wrap else None for n, wrap in zip(space, wraps, strict=True)]
    layout.spacing = layout.spacing or [2 * np.pi / max(space)] * len(space)
    layout.time, layout.dt, layout.masked = dt * np.arange(len(fields)), dt, bool(np.isnan(fields).any())
    writer.write(Computed("a test", layout, lambda: iter(fields), constants=constant_fields), path)
    return datastore.open(path)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape)
    return module


def prepared(store, *overrides, recipe="refiner/smoke"):
    """A task, and its model with random weights, ready for batches."""
    task = RefinerTask(resolve(recipe, list(overrides)), store)
    model = randomised(task.create(FirstStart()))
    task.prepare(model, Resources(torch.device("cpu"), 1 << 20, 1))
    return task, model


def smooth_noise(shape, dims, seed=0, length=1.5):
    """Periodic random fields of unit variance over the last `dims` axes, with a correlation `length` in cells."""
    axes = tuple(range(-dims, 0))
    k2 = sum(k**2 for k in np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n) for n in shape[-dims:]), indexing="ij"))
    modes = np.fft.fftn(np.random.default_rng(seed).standard_normal(shape), axes=axes) * np.exp(-k2 * length**2 / 2)
    fields = np.fft.ifftn(modes * (k2 > 0), axes=axes).real
    return (fields / fields.std()).astype(np.float32)
