"""Brings a locked run folder to a state from which training can go on, whatever ended the last attempt."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

from datastore import InputError
from hpc.engine import run_files
from hpc.engine.checkpoints import publish
from hpc.engine.metadata import read_metadata
from hpc.engine.request import Request
from hpc.engine.run import Run, RunRecord, State
from hpc.engine.weights import read_weights


def newest_intact(run: Run, say: Callable[[str], None], repair: bool) -> State:
    """The state of the newest checkpoint that passes its checksums. To `repair` sets damaged ones aside."""
    damaged = {}
    for step in run.steps():
        if not (problem := run.damage(step)):
            break
        damaged[step] = problem
    else:
        found = "".join(f"; step-{step}: {problem}" for step, problem in damaged.items())
        raise InputError(
            f"{run.path} has no intact checkpoint{found}. Train into a new --out with --init {run.weights}, or pass "
            "--overwrite to start again."
        )
    for bad, problem in damaged.items():
        say(f"Checkpoint step-{bad} is damaged ({problem}). Falling back to step-{step}.")
        if repair:
            _set_aside(run, bad)
    state = run.manifest(step).state
    if state.best_step not in (None, step) and (problem := run.damage(state.best_step)):
        if repair:
            _set_aside(run, state.best_step)
        if _published_step(run) != state.best_step:  # otherwise that is the one copy left, and it must stay
            say(f"The best checkpoint, step-{state.best_step}, is damaged ({problem}). A new best will be sought.")
            state.best_step = state.best_score = None
    return state


def _published_step(run: Run) -> int | None:
    """The step of weights.safetensors, if it is intact."""
    try:
        read_weights(run.weights)
    except (InputError, FileNotFoundError):
        return None
    return read_metadata(run.weights).step


def _set_aside(run: Run, step: int) -> None:
    names = (f"damaged-{step}" if number == 1 else f"damaged-{step}-{number}" for number in itertools.count(1))
    if run.checkpoint(step).exists():
        run.checkpoint(step).rename(next(path for name in names if not (path := run.checkpoints / name).exists()))


def begin(request: Request, record: RunRecord, state: State, say: Callable[[str], None]) -> None:
    """Records the request, and drops what a killed attempt logged beyond its last checkpoint."""
    run, train = request.run, request.recipe.train
    run_files.remove_scratch(run)
    if state.step:
        before = run.record.steps
        if before != request.total and state.step < request.total:
            old, new = train.lr_at(min(state.step, before - 1), before), train.lr_at(state.step, request.total)
            say(
                f"The run's length changes from {before} to {request.total} steps. The {train.schedule} schedule now "
                f"spans the new length, so the learning rate goes from {old:.3g} to {new:.3g}."
            )
        publish(run, state.best_step or state.step)
    else:
        run_files.discard(run)
    if not run_files.write_record(run, record):
        say(f"{run.config} has been edited, so it is kept as it is. The recipe in use is in {run.record_file.name}.")
    for log, last in ((run.metrics, state.step), (run.validation, state.validated)):
        _truncate(log, last)


def _truncate(log: Path, last: int) -> None:
    with log.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line or json.loads(line)["step"] > last:
                break
            size += len(line)
        file.truncate(size)
