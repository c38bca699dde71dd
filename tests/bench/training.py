"""The product's own training step and the plain forms' steps, each callable one step at a time."""

import copy

import torch
from hpc.engine.stepper import Stepper

from hpc.engine import batching
from hpc.engine.backend import DataParallel, Objective
from hpc.engine.devices import choose_dtype
from hpc.engine.placement import Placement
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.run import State
from hpc.engine.task import Setup
from hpc.methods import method
from hpc.streaming.harness import ORGANISERS
from jobs.recipes import resolve
from tests.reference import streaming, vtvfm


class Tuned:
    def __init__(self, name, store, *overrides):
        self.recipe = recipe = resolve(name, overrides)
        ranks, self.state = ProcessGroup(Placement(), recipe.engine), State()
        self.device, self.dtype = ranks.device, choose_dtype(recipe.engine.precision, ranks.device)
        self.task = method(recipe.method)["task"](recipe, store)
        self.model = self.task.build().to(self.device)
        self.ema = copy.deepcopy(self.model).requires_grad_(False) if recipe.train.ema else self.model
        self.cost = self.task.cost(self.model, self.dtype.itemsize)
        memory = torch.cuda.mem_get_info()[1] * 0.9 if self.device.type == "cuda" else Placement().node_memory() * 0.65
        plan = batching.plan(recipe, self.model, self.cost, 1, self.device, memory)
        self.task.prepare(self.model, Setup(self.device, plan.recompute, 2 << 30, ranks.threads))
        self.backend = DataParallel(Objective(self.task, self.model, self.device, self.dtype), recipe.train, ranks)
        self.feed = Prefetcher(self.task, plan, 0, self.device, 10**9)
        self._stepper = Stepper(recipe, self.model, self.ema, self.backend, self.feed, ranks, 10**9)

    def step(self):
        return self._stepper.step(self.state, list).values["loss"]


def _stepping(loss, parameters, lr):
    optimizer = torch.optim.Adam(parameters, lr)

    def step():
        value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()  # which waits for a GPU

    return step


def plain_vtvfm_step(tuned):
    model = tuned.task.build().to(tuned.device, memory_format=torch.contiguous_format)
    model.net.layout = torch.contiguous_format
    batch = {k: v.to(tuned.device) for k, v in tuned.task.batch(0, range(tuned.recipe.train.batch)).items()}
    return _stepping(lambda: sum(vtvfm.losses(model, batch, 1, 0.02).values()), model.parameters(), 1e-3)


def plain_fno_step(tuned, net=None):
    net = (net or streaming.PlainFNO(tuned.recipe.model.width)).to(tuned.device)
    batch, (mean, std) = tuned.task.batch(0, range(tuned.recipe.train.batch)), torch.tensor(ORGANISERS[:2])
    x, y = (torch.nn.functional.pad((batch[k] - mean) / std, (0, 1)).to(tuned.device) for k in ("window", "target"))
    return _stepping(lambda: (net(x) - y).square().sum() / y.square().sum(), net.parameters(), 2e-3)
