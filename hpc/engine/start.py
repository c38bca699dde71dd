"""From a request to a running Trainer: join the ranks, claim the folder, and create or restore the model."""

import copy
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from datastore.common.communicator import on_leader
from datastore.common.locking import locked
from datastore.common.progress import Progress
from hpc.engine import identity, memory, recovery, zero
from hpc.engine.backend import Backend, DataParallel, LossModule
from hpc.engine.checkpoints import Checkpointer
from hpc.engine.devices import choose_dtype
from hpc.engine.metadata import DataDescription, Json, WeightsMetadata, read_metadata
from hpc.engine.method import Method
from hpc.engine.metrics_logger import MetricsLogger
from hpc.engine.model import Model
from hpc.engine.placement import Placement
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.randomness import generator
from hpc.engine.request import InitialWeights, Request
from hpc.engine.run import RunRecord, State
from hpc.engine.stop import Stop
from hpc.engine.summary import TrainingSummary
from hpc.engine.task import FirstStart, Resources, Task
from hpc.engine.trainer import Trainer
from hpc.engine.weights import load_strictly, read_weights, tensors_of

#: A model that took longer than this to create is saved after one step, so that even a kill does not repeat the work.
COSTLY_SECONDS = 10.0


@dataclass(frozen=True)
class Beginning:
    """Where a start begins: with new or --init weights, or from a checkpoint."""

    model: Model
    ema: Model
    state: State
    record: RunRecord
    #: The weights file that the model comes from, if any.
    origin: Path | None
    resumed: bool = False
    costly: bool = False


def train(request: Request, method: Method[Any], placement: Placement, stop: Stop) -> TrainingSummary:
    """Trains to the end and returns a summary, or saves and raises Stopped. Every rank calls this."""
    recipe, run = request.recipe, request.run
    recipe.check_ranks(placement.size)
    with ExitStack() as stack:
        group = stack.enter_context(ProcessGroup(placement, recipe.engine))
        resuming = on_leader(group, lambda: _claim(request, stack))
        task = method.task(recipe, request.store)
        dtype, budget = choose_dtype(recipe.engine.precision, group.device), memory.budget(recipe, group)
        if resuming:
            beginning = _resume(request, method, task, group)
        else:
            beginning = create(request, method, task, group, stop, budget)
        footprint = prepare(task, beginning, group, dtype, budget, None if request.dry_run else run.cache)
        summary = TrainingSummary(
            run=str(run.path),
            steps=request.total,
            parameters=sum(parameter.numel() for parameter in beginning.model.parameters()),
            precision=str(dtype).removeprefix("torch."),
            device=group.device.type,
            resumes_from=beginning.state.step if resuming else None,
            **asdict(footprint.plan),
        )
        notes = [*task.notes, footprint.plan.describe()]
        if request.dry_run:
            return summary.model_copy(update={"notes": notes})

        on_leader(group, lambda: recovery.begin(request, beginning.record, beginning.state, notes.append))
        progress = stack.enter_context(Progress("step", group.leader, run.log))
        progress.say(
            f"{recipe.method}: {summary.parameters:,} parameters, {summary.precision} on {summary.device}, "
            f"{group.threads} thread(s) per rank"
        )
        for note in notes:
            progress.say(note)
        trainer = assemble(request, task, beginning, footprint, group=group, dtype=dtype, stop=stop, progress=progress)
        stack.callback(trainer.prefetcher.close)
        if group.leader:
            logger = MetricsLogger(request, beginning.state.step, footprint.flops, group.device, progress)
            trainer.logger = stack.enter_context(closing(logger))
            trainer.checkpointer = stack.enter_context(closing(_checkpointer(request, beginning)))
        trainer.run()
        state = trainer.state
        ending = {"seconds": round(state.seconds, 1), "best_step": state.best_step, "weights": str(run.weights)}
        return summary.model_copy(update=ending)


def _claim(request: Request, stack: ExitStack) -> bool:
    """Locks the run folder, and says whether the run resumes."""
    run = request.run
    if not request.continues():  # before anything is created
        request.initial_weights()
    if not request.dry_run:
        created = not run.path.exists()
        run.path.mkdir(parents=True, exist_ok=True)
        stack.callback(lambda: run.path.rmdir() if created and not any(run.path.iterdir()) else None)
        stack.enter_context(locked(run.lock, f"{run.path} is being trained by another process"))
    return request.continues()


def create(
    request: Request, method: Method[Any], task: Task[Any, Any], group: ProcessGroup, stop: Stop, budget: float
) -> Beginning:
    """A first start. Rank 0 has the task create the model and fit it to the data, and the others copy that."""
    recipe, began = request.recipe, time.monotonic()
    initial = on_leader(group, request.initial_weights)
    models: list[Model] = []

    def on_rank_0(check_stop: Callable[[], None]) -> tuple[DataDescription, Json]:
        parent = read_metadata(initial.model) if initial else None
        parent_weights = read_weights(initial.model) if initial else None
        torch.manual_seed(int(generator(recipe.seed, "weights").integers(1 << 32)))
        with memory.weights_within(budget):
            models.append(task.create(FirstStart(group.device, check_stop, parent, parent_weights)))
        return models[0].data, _fitted(models[0])

    data, fitted = group.while_leader(on_rank_0, stop.reason)
    model = models[0] if group.leader else method.model(recipe, data, fitted)
    group.broadcast(tensors_of(model).values())
    ema = _average_of(model, request)
    if initial:
        _inherit(request, task, initial, model, ema)
    record = on_leader(group, lambda: request.first_record(initial.parent if initial else None))
    costly = time.monotonic() - began > COSTLY_SECONDS
    return Beginning(model, ema, State(), record, initial.model if initial else None, costly=costly)


def _fitted(model: Model) -> Json:
    return model.fitted.model_dump(mode="json") if model.fitted else {}


def _average_of(model: Model, request: Request) -> Model:
    return copy.deepcopy(model).requires_grad_(False) if request.recipe.train.ema else model


def _inherit(request: Request, task: Task[Any, Any], initial: InitialWeights, model: Model, ema: Model) -> None:
    if ema is not model:
        load_strictly(ema, task.inherit(ema, read_weights(initial.ema)), f"--init {request.init}")
    load_strictly(model, task.inherit(model, read_weights(initial.model)), f"--init {request.init}")
    task.notes.append(f"Loaded all {len(tensors_of(model))} tensors, and their EMA, from {initial.model}.")


def _resume(request: Request, method: Method[Any], task: Task[Any, Any], group: ProcessGroup) -> Beginning:
    """A later start. The model comes whole from the newest intact checkpoint, and nothing is fitted."""
    run = request.run
    state = on_leader(group, lambda: recovery.newest_intact(run, task.notes.append, repair=not request.dry_run))
    file = run.checkpoint(state.step) / "model.safetensors"
    saved = read_metadata(file)
    model = method.model(request.recipe, saved.data, saved.fitted)
    ema = _average_of(model, request)
    if ema is not model:
        load_strictly(ema, read_weights(run.averaged(state.step)), file)
    load_strictly(model, read_weights(file), file)
    task.notes.append(f"Resuming from step {state.step} of {request.total}.")
    record = on_leader(group, request.later_record)
    return Beginning(model, ema, state, record, file, resumed=True)


def prepare(
    task: Task[Any, Any],
    beginning: Beginning,
    group: ProcessGroup,
    dtype: torch.dtype,
    budget: float,
    cache_folder: Path | None = None,
) -> memory.Footprint:
    """Moves the model to its device, and plans how a step fits there."""
    if task.recipe.engine.backend == "deepspeed":
        zero.check_real(beginning.model)
    beginning.model.to(group.device)
    beginning.ema.to(group.device)
    resources = Resources(group.device, memory.cache_bytes(task.recipe, group), group.threads, cache_folder)
    task.prepare(beginning.model, resources)
    return memory.fit(task, beginning.model, dtype, group, budget)


def assemble(
    request: Request,
    task: Task[Any, Any],
    beginning: Beginning,
    footprint: memory.Footprint,
    *,
    group: ProcessGroup,
    dtype: torch.dtype,
    stop: Stop,
    progress: Progress,
) -> Trainer:
    """A Trainer that can take steps, and as yet neither logs nor saves."""
    recipe, state = request.recipe, beginning.state
    loss = LossModule(task, beginning.model, group.device, dtype)
    backend: Backend
    if recipe.engine.backend == "deepspeed":
        backend = zero.Zero(loss, recipe, group, footprint.plan)
    else:
        backend = DataParallel(loss, recipe.train, group, footprint.has_unused)
    if beginning.resumed:
        backend.restore(read_weights(request.run.checkpoint(state.step) / "optimizer.safetensors"), state.updates)
    return Trainer(
        request=request,
        task=task,
        model=beginning.model,
        ema=beginning.ema,
        dtype=dtype,
        backend=backend,
        prefetcher=Prefetcher(task, footprint.plan, group.rank, group.device, request.total),
        group=group,
        stop=stop,
        state=state,
        progress=progress,
        save_at_once=beginning.costly,
    )


def _checkpointer(request: Request, beginning: Beginning) -> Checkpointer:
    store = request.store
    if beginning.resumed and beginning.origin:
        frames = identity.trained_frames(beginning.origin, store)
    else:
        frames = identity.frames_after_training(beginning.origin, store, store.split(request.recipe.training_split()))
    metadata = WeightsMetadata(
        recipe=beginning.record.recipe,
        data=beginning.model.data,
        fitted=_fitted(beginning.model),
        experiment=identity.experiment(beginning.record),
        frames_known=frames.complete,
    )
    return Checkpointer(request.run, metadata, frames.digests, request.recipe.train.keep)
