"""The product's own training step, callable one step at a time."""

import copy

import torch

from hpc.engine import batching
from hpc.engine.backend import DataParallel, Objective
from hpc.engine.devices import choose_dtype
from hpc.engine.feed import Feed
from hpc.engine.placement import Placement
from hpc.engine.ranks import Ranks
from hpc.engine.run import State
from hpc.engine.stepper import Stepper
from hpc.engine.task import Setup
from hpc.methods import method
from jobs.recipes import resolve


class Tuned:
    def __init__(self, name, store, *overrides):
        self.recipe = recipe = resolve(name, overrides)
        ranks, self.state = Ranks(Placement(), recipe.engine), State()
        self.device, self.dtype = ranks.device, choose_dtype(recipe.engine.precision, ranks.device)
        self.task = method(recipe.method)["task"](recipe, store)
        self.model = self.task.build().to(self.device)
        self.ema = copy.deepcopy(self.model).requires_grad_(False)
        self.cost = self.task.cost(self.model, self.dtype.itemsize)
        memory = torch.cuda.mem_get_info()[1] * 0.9 if self.device.type == "cuda" else Placement().node_memory() * 0.65
        plan = batching.plan(recipe, self.model, self.cost, 1, self.device, memory)
        self.task.prepare(self.model, Setup(self.device, plan.recompute, 2 << 30, ranks.threads))
        self.backend = DataParallel(Objective(self.task, self.model, self.device, self.dtype), recipe.train, ranks)
        feed = Feed(self.task, plan, 0, self.device, 10**9)
        self._stepper = Stepper(recipe, self.model, self.ema, self.backend, feed, ranks, 10**9)

    def step(self):
        return self._stepper.step(self.state, list).values["loss"]
