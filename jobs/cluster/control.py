"""Queueing, cancelling and waiting, on either scheduler."""

import sys
import time
from collections.abc import Sequence

from datastore.common import locking
from jobs.cluster.folder import JobFolder
from jobs.cluster.scheduler import NoAnswer, Seen
from jobs.cluster.states import ACTIVE, TaskState, describe, judge, overall, scheduler, snapshot
from jobs.launch.outcome import failed
from jobs.output import cell

#: How long `wait` bears with a scheduler that does not answer. A controller's restart takes minutes.
_PATIENCE_SECONDS = 3600
#: The time between two questions grows by this share of the time waited so far.
_BACK_OFF = 0.1
_PROGRESS_SECONDS = 10


def retry(folder: JobFolder) -> list[str]:
    """Queues each task that is neither done nor on its way, and all that comes after one. Gives their names."""
    backend = scheduler(folder.plan)
    with locking.locked(folder.path / ".lock", f"{folder.path} is being submitted"):
        tasks, again = snapshot(folder), set[str]()
        wanted = []
        for found in tasks:
            stale = found.state != "running" and not again.isdisjoint(folder.stages[found.task.stage].after)
            if found.state != "done" and (stale or found.state not in ACTIVE):
                wanted.append(found.task)
                again.add(found.task.stage)
        if not wanted:
            return []
        names = {task.name for task in wanted}
        active = [found.task for found in tasks if found.state in ACTIVE and found.task.name not in names]
        backend.stop(folder, wanted)  # some may still be queued behind a dependency that can never be met
        folder.set_cancelled(False)
        backend.queue(folder, wanted, active)
    return [task.name for task in wanted]


def cancel(folder: JobFolder) -> list[str]:
    """Stops every task that is queued or running, and gives their names."""
    tasks = snapshot(folder)
    active = [found.task for found in tasks if found.state in ACTIVE]
    if active:
        folder.set_cancelled(True)
        scheduler(folder.plan).stop(folder, [found.task for found in tasks if found.state != "done"])
    return [task.name for task in active]


class _Follower:
    """The scheduler's latest answer, renewed less often as time passes."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._scheduler = folder, scheduler(folder.plan)
        self._began = self._answered = self._due = time.monotonic()
        self._seen = {name: Seen("pending") for name in folder.tasks}

    def interval(self) -> float:
        shortest, longest = self._scheduler.POLL_SECONDS
        return min(longest, shortest + _BACK_OFF * (time.monotonic() - self._began))

    def states(self) -> list[TaskState]:
        tasks = list(self._folder.tasks.values())
        if time.monotonic() >= self._due and not all(map(self._folder.done, tasks)):
            try:
                self._seen = self._scheduler.poll(self._folder)
                self._answered = time.monotonic()
            except NoAnswer as error:
                if time.monotonic() > self._answered + _PATIENCE_SECONDS:
                    raise
                print(f"{error}. Still waiting.", file=sys.stderr, flush=True)
            self._due = time.monotonic() + self.interval()
        return judge(self._folder, tasks, self._seen)


def wait(folder: JobFolder) -> list[TaskState]:
    """Follows the tasks until none is active, and prints what changes to standard error."""
    follower, shown, progress_due = _Follower(folder), dict[str, str](), 0.0
    while True:
        tasks = follower.states()
        if show_progress := time.monotonic() >= progress_due:
            progress_due = time.monotonic() + max(_PROGRESS_SECONDS, follower.interval())
        for found in tasks:
            is_news = shown.get(found.task.name) != found.state + found.why
            if (is_news and (found.state != "pending" or len(tasks) == 1)) or (show_progress and _trains(found)):
                row = {key: value for key, value in describe(found).items() if key not in ("task", "stage")}
                print(f"{found.task.name}: {cell(row)}", file=sys.stderr, flush=True)
            shown[found.task.name] = found.state + found.why
        if overall(tasks) not in ACTIVE:
            return tasks
        time.sleep(follower.interval() / 4)  # the tasks' own records cost the scheduler nothing


def _trains(found: TaskState) -> bool:
    return found.state == "running" and found.task.run is not None


def raise_unless_done(folder: JobFolder, tasks: Sequence[TaskState]) -> None:
    """Raises the first failure, or else whatever kept a task from being done."""
    unfinished = [found for found in tasks if found.state != "done"]
    if not unfinished:
        return
    first = next((found for found in unfinished if found.state == "failed"), unfinished[0])
    what = "failed" if first.state == "failed" else f"is {first.state}"
    why = f": {first.why}" if first.why else ""
    raise failed(f"{first.task.name} {what}{why} (see `eddyline status {folder.path}`)", first.status).as_error()
