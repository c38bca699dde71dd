"""A tiny method with planted faults, behind the real command line: python -m tests.hpc.probe train ..."""

import atexit
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from datastore.common.settings import Settings
from hpc.engine.config import Recipe
from hpc.engine.metadata import DataDescription
from hpc.engine.method import Method
from hpc.engine.model import Model
from hpc.engine.randomness import generator, shuffled
from hpc.engine.task import Cost, Task

SAMPLES = 37


class Network(Settings):
    width: int = 16
    norm: bool = False
    dropout: float = 0.0
    #: A layer that `forward` never calls, which only a trial pass can find out.
    unused: bool = False


class Faults(Settings):
    """Under `evaluate`, which may change between the starts of a run."""

    gain: float = 1.0
    nan_loss: list[int] = []  # noqa: RUF012
    nan_gradient: list[int] = []  # noqa: RUF012
    #: At this step the last rank does `act`: raise, or send itself a signal.
    at: int = -1
    act: str = "SIGUSR1"
    step_seconds: float = 0.0
    fit_seconds: float = 0.0
    validations: int = 3
    validation_seconds: float = 0.0
    #: A folder in which each rank lists what it trained on and validated.
    trace: str | None = None


class Config(Recipe):
    model: Network = Network()
    evaluate: Faults = Faults()

    def samples(self, store):
        return SAMPLES


class Net(Model):
    def __init__(self, network, data):
        super().__init__(data)
        width = network.width
        norm = [nn.BatchNorm1d(width)] if network.norm else []
        middle = [*norm, nn.Tanh(), nn.Dropout(network.dropout), nn.Linear(width, width)]
        self.layers = nn.Sequential(nn.Linear(5, width), *middle, nn.Tanh(), nn.Linear(width, 1))
        self.spare = nn.Linear(2, 2) if network.unused else None

    def forward(self, x):
        return self.layers(x)


class Probe(Task):
    best = "error"

    def __init__(self, recipe, store):
        super().__init__(recipe, store)
        self.faults, self.validations = recipe.evaluate, recipe.evaluate.validations
        self.rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.last = self.rank == size - 1
        self.inputs = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(0))

    def create(self, start):
        self._trace("fitted", os.getpid())
        finish = time.monotonic() + self.faults.fit_seconds
        while time.monotonic() < finish:
            start.check_stop()
            time.sleep(0.05)
        return Net(self.recipe.model, DataDescription.of(self.store))

    def estimate(self, model, itemsize):
        return None if self.recipe.model.unused else Cost(1e3, {"none": 1e3})

    def prepare(self, model, resources):
        self._trace("cache", resources.cache_bytes)

    def _trace(self, kind, *values):
        if self.faults.trace:
            with Path(self.faults.trace, f"{kind}-{self.rank}").open("a") as file:
                file.writelines(f"{value}\n" for value in values)

    def batch(self, step, slots):
        chosen = torch.from_numpy(shuffled(self.recipe.seed, step, slots, self.recipe.train.batch, SAMPLES))
        noise = np.stack([generator(self.recipe.seed, "noise", step, slot).standard_normal(5, "f4") for slot in slots])
        return {
            "x": self.inputs[chosen] + 0.1 * torch.from_numpy(noise),
            "index": chosen,
            "step": torch.full((len(slots),), step + 1),
        }

    def loss(self, model, batch):
        faults, step, x = self.faults, batch["step"][0].item(), batch["x"]
        self._trace("samples", *(f"{step} {index}" for index in batch["index"].tolist()))
        time.sleep(faults.step_seconds)
        if self.last and step == faults.at:
            if faults.act == "raise":
                raise ValueError("planted failure")
            os.kill(os.getpid(), getattr(signal, faults.act))
        output = model(x * torch.nan if self.last and step in faults.nan_loss else x).float()
        output.register_hook(lambda g: g * (torch.inf if self.last and step in faults.nan_gradient else faults.gain))
        return {"loss": (output[:, 0] - 3 * x[:, 0] * x[:, 1].sin()).square().mean()}

    def validate(self, model, item):
        self._trace("validated", item)
        time.sleep(self.faults.validation_seconds)
        return {"error": (model(self.inputs[item % SAMPLES, None]).item() - 0.1) ** 2, "item": item}


class ProbeMethod(Method):
    recipe = Config

    def task(self, recipe, store):
        return Probe(recipe, store)

    def model(self, recipe, data, fitted):
        return Net(recipe.model, data)


METHOD = ProbeMethod()

if __name__ == "__main__":
    from jobs.main import main

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        atexit.register(os.abort)  # as a late gloo thread now and then does, if a rank lets the interpreter shut down
    main()
