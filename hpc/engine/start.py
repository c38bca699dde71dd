"""From a request to a running loop: join the ranks, claim the folder, build and restore the model."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from datastore.common import atomic_io
from datastore.common.communicator import on_leader
from datastore.common.progress import Progress
from hpc.engine import batching, card, recovery
from hpc.engine.backend import Backend, DataParallel, Objective
from hpc.engine.checkpoints import Saver
from hpc.engine.devices import choose_dtype
from hpc.engine.loop import Loop
from hpc.engine.metrics_logger import MetricsLogger
from hpc.engine.placement import Placement
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.randomness import generator
from hpc.engine.request import Request
from hpc.engine.run import FORMAT_VERSION, State, read_card
from hpc.engine.stepper import Stepper
from hpc.engine.stop import Stop
from hpc.engine.task import Cost, Setup, Task
from hpc.engine.weights import load_strictly, read_weights
from hpc.engine.zero import Zero

#: Shares of a node's memory, unless engine.cache_gb and engine.memory_gb say otherwise.
_CACHE_SHARE, _COMPUTE_SHARE, _GPU_SHARE = 0.25, 0.65, 0.9


def train(request: Request, make_task: Callable[..., Task], placement: Placement, stop: Stop) -> dict[str, Any]:
    """Trains to the end and returns a summary, or saves and raises Stopped. Every rank calls this."""
    recipe, run = request.recipe, request.run
    recipe.check_ranks(placement.size)
    with ExitStack() as stack:
        ranks = stack.enter_context(ProcessGroup(placement, recipe.engine))
        resuming = on_leader(ranks, lambda: _claim(request, stack))
        task = make_task(recipe, request.store)
        torch.manual_seed(int(generator(recipe.seed, "weights").integers(1 << 32)))
        model = task.build().to(ranks.device)
        ema = copy.deepcopy(model).requires_grad_(False) if recipe.train.ema else model
        dtype = choose_dtype(recipe.engine.precision, ranks.device)
        cost = task.cost(model, dtype.itemsize)
        plan, cache = _plan(request, model, cost, ranks, placement)
        notes = [*task.notes, plan.describe()]
        state = State()
        if not resuming:
            seen = _initialise(request, task, model, ema, notes)
        elif not request.dry_run:
            state = on_leader(ranks, lambda: recovery.newest_intact(run, notes.append))
            seen = _restore(request, state.step, model, ema)
            notes.append(f"Resuming from step {state.step} of {request.total}.")
        parameters = sum(p.numel() for p in model.parameters())
        precision = str(dtype).removeprefix("torch.")
        summary = {"run": str(run.path), "steps": request.total, "parameters": parameters, "precision": precision}
        if request.dry_run:
            return summary | {"resumes_from": max(run.steps()) if resuming else None, "notes": notes, **asdict(plan)}

        on_leader(ranks, lambda: recovery.begin(request, state, notes.append))
        progress = stack.enter_context(Progress("step", ranks.leader, run.path / "train.log"))
        progress.say(
            f"{recipe.method}: {parameters:,} parameters, {precision} on {ranks.device.type}, "
            f"{ranks.threads} thread(s) per rank"
        )
        for note in notes:
            progress.say(note)
        task.prepare(model, Setup(ranks.device, plan.recompute, cache, ranks.threads))
        objective = Objective(task, model, ranks.device, dtype)
        sharded = recipe.engine.backend == "deepspeed"
        backend: Backend = (
            Zero(objective, recipe, ranks, plan) if sharded else DataParallel(objective, recipe.train, ranks)
        )
        if resuming:
            backend.restore(read_weights(run.checkpoint(state.step) / "optimizer.safetensors"), state.updates)
        feed = stack.enter_context(closing(Prefetcher(task, plan, ranks.rank, ranks.device, request.total)))
        stepper = Stepper(recipe, model, ema, backend, feed, ranks, request.total)
        loop = Loop(request, task, model, ema, dtype, backend, stepper, feed, ranks, stop, progress, state)
        if ranks.leader:
            data = card.describe(request.store) | task.facts
            about = {"eddyline_format": FORMAT_VERSION, "recipe": recipe.model_dump(), "data": data}
            about["seen"] = card.with_training_frames(seen, request.store, recipe.training_split())
            loop.journal = stack.enter_context(
                closing(MetricsLogger(request, state.step, cost.flops, ranks.device, progress))
            )
            loop.saver = stack.enter_context(closing(Saver(run, about, recipe.train.keep)))
        loop.run()
        return summary | {"seconds": round(state.seconds, 1), "best_step": state.best_step, "weights": str(run.weights)}


def _claim(request: Request, stack: ExitStack) -> bool:
    """Locks the run folder, and says whether the run resumes."""
    run = request.run
    if not request.continues():  # before anything is created
        request.initial_weights()
    if not request.dry_run:
        created = not run.path.exists()
        run.path.mkdir(parents=True, exist_ok=True)
        stack.callback(lambda: run.path.rmdir() if created and not any(run.path.iterdir()) else None)
        stack.enter_context(atomic_io.locked(run.lock, f"{run.path} is being trained by another process"))
    return request.continues()


def _plan(
    request: Request, model: nn.Module, cost: Cost, ranks: ProcessGroup, placement: Placement
) -> tuple[batching.Batching, int]:
    """The batching, and this rank's share of the node's cache.

    Both come from total memory, not free memory, so that the same machine always cuts a batch in the same way.
    """
    engine, node = request.recipe.engine, placement.node_memory()
    cache = node * _CACHE_SHARE if engine.cache_gb is None else engine.cache_gb * batching.GIB
    budget = node * _COMPUTE_SHARE / ranks.local_size
    if ranks.device.type == "cuda":
        budget = _GPU_SHARE * torch.cuda.get_device_properties(ranks.device).total_memory
    budget = min(ranks.allgather(engine.memory_gb * batching.GIB if engine.memory_gb else budget))
    return batching.plan(request.recipe, model, cost, ranks.size, ranks.device, budget), int(cache / ranks.local_size)


def _initialise(request: Request, task: Task, model: nn.Module, ema: nn.Module, notes: list[str]) -> dict[str, Any]:
    """Applies --init, and returns the frames that its weights were trained on."""
    files = request.initial_weights()
    if files is None:
        return {}
    for target, file in ((ema, files[1]), (model, files[0])):
        load_strictly(target, task.remap(read_weights(file)), f"--init {request.init}")
    groups: dict[str, int] = {}
    for name in model.state_dict():
        group = ".".join(name.split(".")[:-1][:2]) or name
        groups[group] = groups.get(group, 0) + 1
    listed = ", ".join(f"{group} ({count})" for group, count in groups.items())
    notes.append(f"Loaded all {sum(groups.values())} tensors, and their EMA, from {files[0]}: {listed}")
    return read_card(files[0])["seen"]


def _restore(request: Request, step: int, model: nn.Module, ema: nn.Module) -> dict[str, Any]:
    file = request.run.checkpoint(step) / "model.safetensors"
    load_strictly(model, read_weights(file), file)
    if ema is not model:
        load_strictly(ema, read_weights(request.run.averaged(step)), file)
    return read_card(file)["seen"]
