"""Queueing, cancelling and waiting, on either scheduler."""

import sys
import time

from datastore.common import atomic_io
from jobs import outcome
from jobs.cluster.folder import JobFolder
from jobs.cluster.states import ACTIVE, TaskState, describe, overall, scheduler, snapshot
from jobs.output import cell


def retry(folder: JobFolder) -> list[str]:
    """Queues each task that is neither done nor on its way, and all that comes after one."""
    backend = scheduler(folder.plan)
    with atomic_io.locked(folder.path / ".lock", f"{folder.path} is being submitted"):
        tasks, again = snapshot(folder), set[str]()
        wanted = []
        for found in tasks:
            stale = found.state != "running" and not again.isdisjoint(found.task.after)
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
    tasks = snapshot(folder)
    active = [found.task for found in tasks if found.state in ACTIVE]
    if active:
        folder.set_cancelled(True)
        scheduler(folder.plan).stop(folder, [found.task for found in tasks if found.state != "done"])
    return [task.name for task in active]


def wait(folder: JobFolder) -> list[TaskState]:
    """Follows the tasks until none is active, asking the scheduler less often as time passes."""
    began, shown = time.monotonic(), dict[str, str]()
    while True:
        tasks = snapshot(folder)
        for found in tasks:
            row = describe(folder, found)
            line = cell({key: value for key, value in row.items() if key not in ("task", "stage", "eta")})
            if shown.get(found.task.name, "") != line and (found.state != "pending" or len(tasks) == 1):
                print(
                    f"{found.task.name}: {line}" + (f"; ETA {row['eta']}" if "eta" in row else ""),
                    file=sys.stderr,
                    flush=True,
                )
            shown[found.task.name] = line
        if overall(tasks) not in ACTIVE:
            return tasks
        time.sleep(min(scheduler(folder.plan).POLL_SECONDS, 0.5 + (time.monotonic() - began) / 30))


def raise_unless_done(folder: JobFolder, tasks: list[TaskState]) -> None:
    if unfinished := sorted((task for task in tasks if task.state != "done"), key=lambda task: task.state != "failed"):
        first = unfinished[0]
        message = (
            f"{first.task.name} {'' if first.state == 'failed' else 'is '}{first.state}"
            + f": {first.why}" * bool(first.why)
        )
        raise outcome.Ended(outcome.failed(f"{message} (see `eddyline status {folder.path}`)", first.status))
