"""The product's own training step and the plain forms' steps, each callable one step at a time."""

from pathlib import Path

import torch

from datastore.common.progress import Progress
from hpc.engine import memory, start
from hpc.engine.devices import choose_dtype
from hpc.engine.placement import Placement
from hpc.engine.prefetcher import to_device
from hpc.engine.process_group import ProcessGroup
from hpc.engine.request import Request
from hpc.engine.run import Run
from hpc.engine.stop import Stop
from hpc.engine.task import FirstStart
from hpc.methods import method
from hpc.streaming.harness import ORGANISERS
from jobs.recipes import resolve
from tests.reference import streaming, vtvfm


class Tuned:
    """A Trainer as `train` builds it, without a run folder."""

    def __init__(self, name, store, *overrides):
        settings = ["train.steps=1000000000", "train.needs_init=false", "engine.cache_gb=2", *overrides]
        self.recipe = recipe = resolve(name, settings)
        entry, group, stop = method(recipe.method), ProcessGroup(Placement(), recipe.engine), Stop()
        request, budget = Request(recipe, store, Run(Path("unused"))), memory.budget(recipe, group)
        self.device, self.dtype = group.device, choose_dtype(recipe.engine.precision, group.device)
        self.task = entry.task(recipe, store)
        beginning = start.create(request, entry, self.task, group, stop, budget)
        footprint = start.prepare(self.task, beginning, group, self.dtype, budget)
        quiet = {"stop": stop, "progress": Progress("step", enabled=False)}
        self.trainer = start.assemble(request, self.task, beginning, footprint, group=group, dtype=self.dtype, **quiet)
        self.model, self.plan = beginning.model, footprint.plan
        #: Of one sample's forward and backward pass.
        self.flops = footprint.flops

    def step(self):
        return self.trainer.train_step().terms["loss"]

    def close(self):
        """Ends the threads that make batches."""
        self.trainer.prefetcher.close()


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
    model = tuned.task.create(FirstStart()).to(tuned.device, memory_format=torch.contiguous_format)
    model.net.layout = torch.contiguous_format
    batch = to_device(tuned.task.batch(0, range(tuned.recipe.train.batch)), tuned.device)
    return _stepping(lambda: sum(vtvfm.losses(model, batch, 1, 0.02).values()), model.parameters(), 1e-3)


def plain_fno_step(tuned, net=None):
    net = (net or streaming.PlainFNO(tuned.recipe.model.width)).to(tuned.device)
    batch, (mean, std) = tuned.task.batch(0, range(tuned.recipe.train.batch)), torch.tensor(ORGANISERS[:2])
    x, y = (torch.nn.functional.pad((batch[k] - mean) / std, (0, 1)).to(tuned.device) for k in ("window", "target"))
    return _stepping(lambda: (net(x) - y).square().sum() / y.square().sum(), net.parameters(), 2e-3)
