"""Each task's state, from its own records and at most one question to the scheduler."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

from datastore import InputError
from datastore.common.atomic_io import read_json
from hpc.engine.run import Run
from jobs.cluster import local, slurm
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Plan, Task
from jobs.cluster.scheduler import Scheduler, Seen
from jobs.launch.outcome import first_failure

#: A skipped task waited on a failure, and a missing one was never queued. The first that occurs stands for a folder.
State = Literal["running", "pending", "failed", "cancelled", "missing", "skipped", "done"]
ACTIVE = ("pending", "running")
_LISTED = 12
_TAIL_BYTES = 4096


def scheduler(plan: Plan) -> Scheduler:
    """The scheduler that a plan was made for."""
    if plan.profile.scheduler == "slurm":
        return slurm
    return local


@dataclass
class TaskState:
    """Where a task stands, and why."""

    task: Task
    state: State
    why: str = ""
    #: The exit status that stands for it, and the rank whose log tells most.
    status: int = 1
    failed_rank: int = 0
    #: The saved result of its job, once it is done.
    result: dict[str, Any] = field(default_factory=dict)


def _last_line(path: Path) -> bytes:
    """The last whole line of a file that may still be growing."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            lines = file.read().split(b"\n")[:-1]
    except FileNotFoundError:
        return b""
    return lines[-1] if lines else b""


def snapshot(folder: JobFolder, tasks: Sequence[Task] | None = None) -> list[TaskState]:
    """The states of some tasks, or of all. The scheduler is not asked if they are all done."""
    tasks = list(folder.tasks.values()) if tasks is None else tasks
    return judge(folder, tasks, {} if all(map(folder.done, tasks)) else scheduler(folder.plan).poll(folder))


def judge(folder: JobFolder, tasks: Sequence[Task], seen: Mapping[str, Seen]) -> list[TaskState]:
    """The tasks' states, given the scheduler's answer.

    The records are read after that answer, so a task that ends in between is seen as done, never as vanished.
    """
    ids, cancelled = folder.ids(), folder.cancelled()
    found: list[TaskState] = []
    broken: dict[str, str] = {}
    for task in tasks:
        outcomes, (phase, reason) = folder.outcomes(task), seen.get(task.name, Seen("ended"))
        failure = first_failure(outcomes)
        blocker = next((broken[stage] for stage in folder.stages[task.stage].after if stage in broken), None)
        if all(outcome and outcome.state == "done" for outcome in outcomes):
            state = TaskState(task, "done", result=max((outcome.result for outcome in outcomes if outcome), key=len))
        elif phase == "running" or (phase == "pending" and not blocker):
            state = TaskState(task, phase, reason)
        elif failure and not failure.secondary:
            state = TaskState(task, "failed", failure.error, failure.status, outcomes.index(failure))
        elif cancelled or (reason == "CANCELLED" and not blocker):
            state = TaskState(task, "cancelled")
        elif blocker:
            state = TaskState(task, "skipped", f"it waits for {blocker}")
        elif task.name not in ids and not folder.record(task, "started").exists():
            state = TaskState(task, "missing", "it was never started")
        elif reason == "OUT_OF_MEMORY":
            state = TaskState(task, "failed", "Slurm ended it for running out of memory; ask for more --memory")
        elif said := [outcome.error for outcome in outcomes if outcome and outcome.error]:
            state = TaskState(task, "failed", said[0])
        else:
            last = _last_line(scheduler(folder.plan).log(folder, task, 0)).decode(errors="replace")
            state = TaskState(task, "failed", f"it ended without a result ({reason or 'no longer queued'}). {last}")
        if state.state not in ("done", *ACTIVE):
            broken.setdefault(task.stage, blocker or task.name)
        found.append(state)
    return found


def overall(tasks: Sequence[TaskState]) -> State:
    """One state for a whole folder."""
    return min((task.state for task in tasks), key=get_args(State).index)


def describe(found: TaskState) -> dict[str, Any]:
    """A row of `status`, with the progress of a task that trains."""
    task = found.task
    row: dict[str, Any] = {"task": task.name, "stage": task.stage, **task.labels, "state": found.state}
    if task.run and (line := _last_line(Run(Path(task.run)).metrics)) and b"\0" not in line:
        last = json.loads(line)
        row |= {"step": last["step"], "of": read_json(Run(Path(task.run)).record_file)["steps"], "loss": last["loss"]}
        if found.state == "running" and last["eta_s"] is not None:
            row["eta"] = str(timedelta(seconds=last["eta_s"]))
    return row | ({"why": found.why.strip()} if found.why else {})


def condensed(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a terminal: many tasks of one stage in one state become a count."""
    totals, seen = Counter((row["stage"], row["state"]) for row in rows), Counter[tuple[str, str]]()
    shown = []
    for row in rows:
        key = (row["stage"], row["state"])
        seen[key] += 1
        listed = _LISTED if totals[key] <= _LISTED or row["state"] in ("failed", "running") else 0
        if seen[key] <= listed:
            shown.append({name: value for name, value in row.items() if name != "stage"})
        elif seen[key] == listed + 1:
            rest = f"{totals[key] - listed} more" if listed else totals[key]
            shown.append({"task": f"{row['stage']} ({rest} tasks)", "state": row["state"]})
    return shown


def most_telling(tasks: Sequence[TaskState], name: str | None) -> TaskState:
    """Of the tasks or stage with that name: the first failed one, else a running one, else the last that ran."""
    chosen = [found for found in tasks if name in (None, found.task.name, found.task.stage)]
    if not chosen:
        stages = ", ".join(dict.fromkeys(found.task.stage for found in tasks))
        raise InputError(f"there is no task {name}; the stages are {stages}")
    for state, candidates in (("failed", chosen), ("running", chosen), ("done", chosen[::-1])):
        if telling := [found for found in candidates if found.state == state]:
            return telling[0]
    return chosen[0]
