"""Brings a locked run folder to a state from which training can go on, whatever ended the last attempt."""

import json
from collections.abc import Callable
from pathlib import Path

from omegaconf import OmegaConf

from datastore import InputError
from datastore.common import atomic_io
from hpc.engine.checkpoints import publish
from hpc.engine.request import Request
from hpc.engine.run import Run, State


def newest_intact(run: Run, say: Callable[[str], None]) -> State:
    """The state of the newest checkpoint that passes its checksums. Damaged newer ones are set aside."""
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
        _set_aside(run, bad)
    state = State(**run.manifest(step)["state"])
    if state.best_step not in (None, step) and (problem := run.damage(state.best_step)):
        say(f"The best checkpoint, step-{state.best_step}, is damaged ({problem}). The search for the best restarts.")
        _set_aside(run, state.best_step)
        state.best_step = state.best_score = None
    return state


def _set_aside(run: Run, step: int) -> None:
    aside = run.checkpoints / f"damaged-{step}"
    if run.checkpoint(step).exists():
        atomic_io.remove(aside)
        run.checkpoint(step).rename(aside)


def begin(request: Request, state: State, say: Callable[[str], None]) -> None:
    """Records the request, and drops what a killed attempt logged beyond its last checkpoint."""
    run, record, train = request.run, request.record(), request.recipe.train
    atomic_io.remove_partial(run.checkpoints)
    for leftover in run.path.glob(atomic_io.PARTIAL + "*"):  # not in evaluations/, where others may be at work
        atomic_io.remove(leftover)
    if state.step:
        record["init"], before = run.record["init"], run.record["steps"]
        if before != request.total and state.step < request.total:
            old, new = train.lr_at(min(state.step, before - 1), before), train.lr_at(state.step, request.total)
            say(
                f"The run's length changes from {before} to {request.total} steps. The {train.schedule} schedule now "
                f"spans the new length, so the learning rate goes from {old:.3g} to {new:.3g}."
            )
        publish(run, state.best_step or state.step)
    else:
        if run.checkpoints.exists():  # renamed first, so that a kill cannot leave half of an old run to resume
            atomic_io.remove(run.checkpoints.rename(run.path / f"{atomic_io.PARTIAL}old"))
        for name in (run.weights.name, run.evaluations.name, "tensorboard", "report.html", "previews"):
            atomic_io.remove(run.path / name)
    atomic_io.write_json(run.record_file, record)
    atomic_io.write_text(run.config, OmegaConf.to_yaml(record["recipe"]))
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
