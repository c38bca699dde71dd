"""What each Slurm task runs: the command as a child, whose stop at a time limit becomes a requeue."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from datastore.common import atomic_io
from datastore.common.errors import InputError
from jobs import outcome
from jobs.child import Child, forward_signals
from jobs.cluster.folder import JobFolder, Task


def run_task(path: str, name: str) -> None:
    """Never returns: a return would make submitit record a success, whatever had happened."""
    children: list[Child] = []
    received = forward_signals(lambda: children)
    folder = JobFolder(Path(path))
    task, rank = folder.tasks[name], int(os.environ["SLURM_PROCID"])
    record = folder.record(task, rank)
    if folder.done(task):
        sys.exit(0)
    if absent := [other.name for stage in task.after for other in folder.stages[stage] if not folder.done(other)]:
        atomic_io.write_json(record, outcome.failed(f"{absent[0]}, which it waits for, is not done", secondary=True))
        sys.exit(1)
    # MPI's link to Slurm is an inherited file descriptor.
    children.append(Child(f"rank {rank}", task.arguments, record, {}, cwd=folder.plan["cwd"], close_fds=False))
    for number in received[:1]:
        children[0].process.send_signal(number)
    children[0].process.wait()
    ending = children[0].outcome() or {}
    if ending["state"] == "stopped" and signal.SIGTERM not in received and not folder.cancelled():
        ending = _requeue(folder, task, ending)
    elif not record.exists() and signal.SIGTERM in received:
        ending["secondary"] = True
    atomic_io.write_json(record, ending)
    # After a pre-emption Slurm requeues by itself. With status 0, a mere signal would release later stages.
    sys.exit(0 if ending["state"] == "done" or ending.get("requeued") else 1)


def _requeue(folder: JobFolder, task: Task, ending: outcome.Outcome) -> outcome.Outcome:
    """Queues the job again, unless restarts have stopped getting anywhere. The first rank to arrive does it."""
    restart, notes = int(os.environ.get("SLURM_RESTART_COUNT", 0)), folder.record(task, "restarts")
    try:
        with atomic_io.locked(notes.with_suffix(".lock"), "another rank is requeueing"):
            before = atomic_io.read_json(notes) if notes.exists() else {"restart": -1, "progress": 0, "idle": 0}
            if before["restart"] == restart:
                return ending | {"requeued": True}
            idle = before["idle"] + 1 if ending["progress"] <= before["progress"] else 0
            if idle > folder.plan["profile"]["max_restarts"]:
                return outcome.failed(f"{idle} starts in a row made no progress; ask for more --time")
            atomic_io.write_json(notes, {"restart": restart, "progress": ending["progress"], "idle": idle})
            job = folder.ids().get(task.name, os.environ["SLURM_JOB_ID"])
            print(f"{time.strftime('%F %T')}  Requeueing job {job}.", flush=True)
            done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, process_group=0)
    except InputError:
        return ending | {"requeued": True}
    if done.returncode > 0:
        return outcome.failed(f"{ending['error']} Slurm would not requeue it: {done.stderr.strip()}")
    return ending | {"requeued": True}
