"""What each Slurm task runs: its job in a child process, whose stop at a time limit becomes a requeue."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from datastore.common import atomic_io
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Task
from jobs.launch import stopping
from jobs.launch.child import Child, importing_from, signal_all
from jobs.launch.outcome import Outcome, failed


class _Restarts(BaseModel):
    """How far a task had come at its last requeue, and how many starts in a row have added nothing."""

    progress: int = 0
    idle: int = 0


def run_task(path: str, name: str) -> None:
    """Never returns: a return would make submitit record a success, whatever had happened."""
    children: list[Child] = []
    with stopping.forwarding(lambda number: signal_all(children, number)) as received:
        folder = JobFolder(Path(path))
        task, rank = folder.tasks[name], int(os.environ["SLURM_PROCID"])
        record = folder.record(task, rank)
        if folder.done(task):
            sys.exit(0)
        awaited = [other for stage in folder.stages[task.stage].after for other in folder.stages[stage].tasks]
        if absent := [other.name for other in awaited if not folder.done(other)]:
            failed(f"{absent[0]}, which it waits for, is not done", secondary=True).write(record)
            sys.exit(1)
        # MPI's link to Slurm is an inherited file descriptor.
        arguments, variables = folder.arguments(task, rank), importing_from(folder.plan.import_path)
        children.append(Child(f"rank {rank}", arguments, record, variables, cwd=folder.plan.cwd, close_fds=False))
        if received:  # it came before there was a child
            signal_all(children, received[0])
        outcome = children[0].wait()
        if outcome.state == "stopped" and signal.SIGTERM not in received and not folder.cancelled():
            outcome = _requeue(folder, task, outcome)
        elif not record.exists() and signal.SIGTERM in received:
            outcome.secondary = True
        outcome.write(record)
    # After a pre-emption Slurm requeues by itself. With status 0, a mere signal would release later stages.
    sys.exit(0 if outcome.state == "done" or outcome.requeued else 1)


def _requeue(folder: JobFolder, task: Task, stopped: Outcome) -> Outcome:
    """Queues the job again, unless restarts have stopped getting anywhere. The first rank to arrive does it."""
    job = folder.ids().get(task.name, os.environ["SLURM_JOB_ID"])
    requeued = stopped.model_copy(update={"requeued": True})
    try:
        folder.record(task, f"requeue-{job}-{os.environ.get('SLURM_RESTART_COUNT', 0)}").touch(exist_ok=False)
    except FileExistsError:
        return requeued
    notes = folder.record(task, "restarts")
    before = _Restarts.model_validate(atomic_io.read_json(notes)) if notes.exists() else _Restarts()
    idle = before.idle + 1 if stopped.progress <= before.progress else 0
    if idle > folder.plan.profile.max_restarts:
        return failed(f"{idle} starts in a row made no progress; ask for more --time")
    atomic_io.write_json(notes, _Restarts(progress=stopped.progress, idle=idle).model_dump())
    print(f"{time.strftime('%F %T')}  Requeueing job {job}.", flush=True)
    done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, process_group=0)
    if done.returncode > 0:
        return failed(f"{stopped.error} Slurm would not requeue it: {done.stderr.strip()}")
    return requeued
