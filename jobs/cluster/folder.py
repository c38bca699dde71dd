"""A job folder: the frozen plan, the scheduler's ids, and each task's own record of how it ended."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common.atomic_io import read_json, write_json
from jobs.outcome import Outcome


@dataclass(frozen=True, eq=False)
class Task:
    """One command, on `ranks` processes."""

    name: str
    stage: str
    after: list[str]
    command: str
    arguments: list[str]
    ranks: int
    #: Whether the command would use a GPU.
    gpu: bool
    resources: dict[str, Any]
    #: The sweep's values. Array parts of one piece of work have the same labels.
    labels: dict[str, str]
    #: The run folder, if it trains.
    run: str | None


def stages(plan: dict[str, Any]) -> dict[str, list[Task]]:
    """The tasks of each stage; a stage comes after all that it waits for."""
    found = {}
    for stage in plan["stages"]:
        shared = {key: stage[key] for key in ("after", "command", "ranks", "gpu", "resources")}
        names = (
            [f"{stage['name']}.{i}" for i in range(len(stage["tasks"]))] if len(stage["tasks"]) > 1 else [stage["name"]]
        )
        found[stage["name"]] = [
            Task(name, stage["name"], **shared, **task) for name, task in zip(names, stage["tasks"], strict=True)
        ]
    return found


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.plan_file, self.logs = self.path / "plan.json", self.path / "logs"
        self._ids, self._cancelled = self.path / "submitted.json", self.path / "cancelled"

    @cached_property
    def plan(self) -> dict[str, Any]:
        if not self.plan_file.is_file():
            raise InputError(f"{self.path} is not a job folder: it has no plan.json")
        return read_json(self.plan_file)

    @cached_property
    def stages(self) -> dict[str, list[Task]]:
        return stages(self.plan)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.name: task for tasks in self.stages.values() for task in tasks}

    def ids(self) -> dict[str, str]:
        """Slurm's id for the latest submission of each task."""
        return read_json(self._ids) if self._ids.exists() else {}

    def add_ids(self, new: dict[str, str]) -> None:
        write_json(self._ids, self.ids() | new)

    def cancelled(self) -> bool:
        return self._cancelled.exists()

    def set_cancelled(self, cancelled: bool) -> None:
        if cancelled:
            self._cancelled.touch()
        else:
            self._cancelled.unlink(missing_ok=True)

    def record(self, task: Task, kind: int | str) -> Path:
        """The file with one rank's outcome, or with some other `kind` of note about the task."""
        return self.path / "tasks" / f"{task.name}+{kind}.json"

    def _writers(self, task: Task) -> range:
        return range(task.ranks if self.plan["profile"]["scheduler"] == "slurm" else 1)

    def outcomes(self, task: Task) -> list[Outcome]:
        found = []
        for rank in self._writers(task):
            try:
                found.append(read_json(self.record(task, rank)) | {"rank": rank})
            except FileNotFoundError:
                found.append({"state": "missing"})
        return found

    def done(self, task: Task) -> bool:
        return all(outcome["state"] == "done" for outcome in self.outcomes(task))

    def forget(self, task: Task) -> None:
        for kind in (*self._writers(task), "restarts", "started"):
            self.record(task, kind).unlink(missing_ok=True)
