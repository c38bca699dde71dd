"""What a scheduler must do. The modules `slurm` and `local` each do it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from datastore.common.errors import Failure
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Plan, Task


class Seen(NamedTuple):
    """A task as the scheduler sees it."""

    phase: Literal["pending", "running", "ended"]
    #: Why it is pending, or how it ended.
    reason: str = ""


class NoAnswer(Failure):
    """The scheduler could not be asked just now."""


class Scheduler(Protocol):
    """Runs a job folder's tasks."""

    #: The shortest and the longest time between two questions while waiting.
    POLL_SECONDS: tuple[float, float]

    def prepare(self, folder: JobFolder, plan: Plan) -> list[str]:
        """Fills in the plan's default resources, checks that it can run, and gives the scripts that would run it."""

    def queue(self, folder: JobFolder, wanted: list[Task], active: list[Task]) -> None:
        """Queues `wanted`, behind the tasks of earlier stages that are `active` or wanted too."""

    def poll(self, folder: JobFolder) -> dict[str, Seen]:
        """Each task that it still remembers, by name."""

    def stop(self, folder: JobFolder, tasks: Sequence[Task]) -> None:
        """Ends these tasks, whether they are queued or running."""

    def log(self, folder: JobFolder, task: Task, rank: int) -> Path:
        """The file with one rank's output."""
