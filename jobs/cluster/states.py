"""Each task's state, from its own records and one question to the scheduler."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common.atomic_io import read_json
from jobs.cluster import local, slurm
from jobs.cluster.folder import JobFolder, Task
from jobs.outcome import first_failure

ACTIVE = ("pending", "running")
_LISTED = 12


def scheduler(plan: dict[str, Any]) -> Any:
    return slurm if plan["profile"]["scheduler"] == "slurm" else local


@dataclass
class TaskState:
    task: Task
    #: pending, running, done, failed, cancelled, skipped (it waited on a failure) or missing (never queued).
    state: str
    why: str = ""
    status: int = 1
    failed_rank: int = 0
    result: dict[str, Any] = field(default_factory=dict)


def _tail(path: Path) -> list[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 4096))
            return file.read().split(b"\n")[:-1]
    except FileNotFoundError:
        return []


def snapshot(folder: JobFolder) -> list[TaskState]:
    # The scheduler is asked first: a task that ends in between is then seen as done, never as vanished.
    live, ids, cancelled = scheduler(folder.plan).poll(folder), folder.ids(), folder.cancelled()
    found: list[TaskState] = []
    broken: dict[str, str] = {}
    for task in folder.tasks.values():
        outcomes, (phase, reason) = folder.outcomes(task), live.get(task.name, ("ended", ""))
        failure, blocker = first_failure(outcomes), next((broken[s] for s in task.after if s in broken), None)
        if all(outcome["state"] == "done" for outcome in outcomes):
            state = TaskState(task, "done", result=outcomes[0]["result"])
        elif phase == "running" or (phase == "pending" and not blocker):
            state = TaskState(task, phase, "" if reason == "None" else reason)
        elif failure and not failure.get("secondary"):
            state = TaskState(task, "failed", failure["error"], failure["status"], failure["rank"])
        elif cancelled or (reason == "CANCELLED" and not blocker):
            state = TaskState(task, "cancelled")
        elif blocker:
            state = TaskState(task, "skipped", f"it waits for {blocker}")
        elif task.name not in ids and not folder.record(task, "started").exists():
            state = TaskState(task, "missing", "it was never started")
        else:
            said = next((outcome["error"] for outcome in outcomes if "error" in outcome), None)
            last = b"".join(_tail(scheduler(folder.plan).log(folder, task, 0))[-1:]).decode(errors="replace")
            state = TaskState(
                task, "failed", said or f"it ended without a result ({reason or 'no longer queued'}). {last}".strip()
            )
        if state.state not in ("done", *ACTIVE):
            broken.setdefault(task.stage, blocker or task.name)
        found.append(state)
    return found


def overall(tasks: list[TaskState]) -> str:
    present = {task.state for task in tasks}
    return next(s for s in ("running", "pending", "failed", "cancelled", "missing", "skipped", "done") if s in present)


def describe(folder: JobFolder, task: TaskState) -> dict[str, Any]:
    row: dict[str, Any] = {"task": task.task.name, "stage": task.task.stage, **task.task.labels, "state": task.state}
    if task.task.run and (lines := _tail(Path(task.task.run, "metrics.jsonl"))) and b"\0" not in lines[-1]:
        last = json.loads(lines[-1])
        row |= {"step": last["step"], "of": read_json(Path(task.task.run, "run.json"))["steps"], "loss": last["loss"]}
        if task.state == "running" and last["eta_s"] is not None:
            row["eta"] = str(timedelta(seconds=last["eta_s"]))
    return row | ({"why": task.why} if task.why else {})


def condensed(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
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
            shown.append(
                {
                    "task": f"{row['stage']} ({totals[key] - listed}{' more' * bool(listed)} tasks)",
                    "state": row["state"],
                }
            )
    return shown


def most_telling(tasks: list[TaskState], name: str | None) -> TaskState:
    """Of the tasks or stage with that name: the first failed one, else a running one, else the last that ran."""
    chosen = [task for task in tasks if name in (None, task.task.name, task.task.stage)]
    if not chosen:
        raise InputError(
            f"there is no task {name}; the stages are {', '.join(dict.fromkeys(t.task.stage for t in tasks))}"
        )
    ordered = [
        *(t for state in ("failed", "running") for t in chosen if t.state == state),
        *(t for t in chosen[::-1] if t.state == "done"),
    ]
    return (ordered or chosen)[0]
