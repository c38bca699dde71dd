"""A job folder: the frozen plan, the scheduler's ids, and each task's own record of how it ended."""

from functools import cached_property
from pathlib import Path

from datastore import InputError
from datastore.common.atomic_io import read_json, write_json
from jobs.cluster.plan import Plan, Stage, Task
from jobs.launch.outcome import Outcome


class JobFolder:
    """The files of one submission. docs/formats.md lists them."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.plan_file, self.logs = self.path / "plan.json", self.path / "logs"
        self._ids, self._cancelled = self.path / "submitted.json", self.path / "cancelled"
        self._finished: dict[str, list[Outcome | None]] = {}

    @cached_property
    def plan(self) -> Plan:
        """What was submitted."""
        if not self.plan_file.is_file():
            raise InputError(f"{self.path} is not a job folder: it has no plan.json")
        return Plan.read(self.plan_file)

    def is_job(self) -> bool:
        """Whether the folder holds a plan of ours, rather than nothing or another tool's plan.json."""
        return self.plan_file.is_file() and b'"eddyline_format"' in self.plan_file.read_bytes()

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """The stages by name, in order."""
        return {stage.name: stage for stage in self.plan.stages}

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The tasks of all stages by name, in order."""
        return {task.name: task for stage in self.plan.stages for task in stage.tasks}

    def ids(self) -> dict[str, str]:
        """Slurm's id for the latest submission of each task."""
        return read_json(self._ids) if self._ids.exists() else {}

    def add_ids(self, new: dict[str, str]) -> None:
        """Notes the ids of tasks that were just queued."""
        write_json(self._ids, self.ids() | new)

    def cancelled(self) -> bool:
        """Whether the user has cancelled the tasks, and not queued them again since."""
        return self._cancelled.exists()

    def set_cancelled(self, cancelled: bool) -> None:
        """Leaves or removes the mark that every machine can see."""
        if cancelled:
            self._cancelled.touch()
        else:
            self._cancelled.unlink(missing_ok=True)

    def record(self, task: Task, kind: int | str) -> Path:
        """The file with one rank's outcome, or with some other `kind` of note about the task."""
        return self.path / "tasks" / f"{task.name}+{kind}.json"

    def arguments(self, task: Task, rank: int = 0) -> list[str]:
        """Saves the task's job in a file, and gives the arguments of `eddyline` that run it."""
        if task.job is None:
            return list(task.arguments)
        file = self.record(task, f"{rank}-job")  # on NFS, replacing a shared file would fail its readers
        write_json(file, task.job)
        return ["run", str(file)]

    def _writers(self, task: Task) -> range:
        resources = self.stages[task.stage].resources
        return range(resources.ranks if resources.scheduler == "slurm" else 1)

    def outcomes(self, task: Task) -> list[Outcome | None]:
        """How each rank ended; None for one that has left no record."""
        if task.name in self._finished:
            return self._finished[task.name]
        found: list[Outcome | None] = []
        for rank in self._writers(task):
            try:
                found.append(Outcome.read(self.record(task, rank)))
            except FileNotFoundError:
                found.append(None)
        if all(outcome and outcome.state == "done" for outcome in found):
            self._finished[task.name] = found
        return found

    def done(self, task: Task) -> bool:
        """Whether every rank has recorded a success."""
        self.outcomes(task)
        return task.name in self._finished

    def forget(self, task: Task) -> None:
        """Removes the records of an attempt that did not succeed."""
        for kind in (*self._writers(task), "restarts", "started"):
            self.record(task, kind).unlink(missing_ok=True)
