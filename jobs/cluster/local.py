"""The local scheduler: one background process that runs a plan's tasks in order, within this machine's cores.

submitit's local executor starts every job at once and has no dependencies, so it cannot do this.
"""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common import atomic_io
from datastore.common.errors import Failure
from jobs import launch
from jobs.child import PYTHON, Child, forward_signals
from jobs.cluster.folder import JobFolder, Task, stages

POLL_SECONDS = 1.0


def _lock(folder: JobFolder) -> Path:
    return folder.path / ".driver"


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("nvidia-smi"):
        return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "-1")]
    return subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    ).stdout.split()


def check(folder: JobFolder, plan: dict[str, Any]) -> list[str]:
    return [shlex.join(["eddyline", *task.arguments]) for tasks in stages(plan).values() for task in tasks]


def queue(folder: JobFolder, wanted: list[Task], active: list[Task]) -> None:
    if atomic_io.is_locked(_lock(folder)):
        raise InputError(f"{folder.path} is still running. Wait for it, or cancel it, and then retry.")
    with (folder.logs / "driver.log").open("a") as log:
        command = [*PYTHON, "-m", __name__, str(folder.path)]
        driver = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
    with driver.stdout or nullcontext() as ready:
        if not (ready and ready.readline()):
            raise Failure(f"the local scheduler did not start; see {log.name}")


def poll(folder: JobFolder) -> dict[str, tuple[str, str]]:
    if not atomic_io.is_locked(_lock(folder)):
        return {}
    live = {}
    for task in folder.tasks.values():
        if not folder.record(task, 0).exists():
            live[task.name] = ("running" if folder.record(task, "started").exists() else "pending", "")
    return live


def stop(folder: JobFolder, tasks: Sequence[Task]) -> None:
    """The driver sees the folder's cancellation by itself, from any machine."""


def log(folder: JobFolder, task: Task, rank: int) -> Path:
    return folder.logs / f"{task.name}.log"


def drive(folder: JobFolder, foreground: bool = False) -> None:
    """Runs every task that is not done, until all have ended or the rest wait on a failure."""
    running: dict[Child, tuple[Task, int, list[str]]] = {}
    received = forward_signals(lambda: list(running))
    with atomic_io.locked(_lock(folder), f"{folder.path} is already running"):
        waiting = [task for task in folder.tasks.values() if not folder.done(task)]
        unfinished = {stage: sum(task.stage == stage for task in waiting) for stage in folder.stages}
        for task in waiting:
            folder.forget(task)
        if not foreground:
            print("ready", flush=True)
        cores, gpus = launch.threads(), _gpus()
        free_cores, free_gpus = cores, list(gpus)
        while True:
            if folder.cancelled() and not received:
                os.kill(os.getpid(), signal.SIGTERM)
            ready = [] if received else [task for task in waiting if not any(unfinished[stage] for stage in task.after)]
            for task in ready:
                on_gpu = bool(gpus) and task.gpu
                ranks = min(task.ranks, cores, len(gpus) if on_gpu else cores)
                fair = cores // min(len(ready) + len(running), task.resources["throttle"])
                share = min(cores, max(ranks, ranks * (task.resources["cpus_per_task"] or 0) or fair))
                siblings = sum(other.stage == task.stage for other, _, _ in running.values())
                if share > free_cores or ranks * on_gpu > len(free_gpus) or siblings >= task.resources["throttle"]:
                    break
                mine = [free_gpus.pop() for _ in range(ranks * on_gpu)]
                free_cores -= share
                waiting.remove(task)
                running[_start(folder, task, ranks, share, mine, foreground)] = (task, share, mine)
            if not running:
                return
            time.sleep(0.05)
            for child in list(running):
                if ending := child.outcome():
                    task, share, mine = running.pop(child)
                    atomic_io.write_json(folder.record(task, 0), ending)
                    unfinished[task.stage] -= ending["state"] == "done"
                    free_cores, free_gpus = free_cores + share, free_gpus + mine


def _start(folder: JobFolder, task: Task, ranks: int, cores: int, gpus: list[str], foreground: bool) -> Child:
    arguments = list(task.arguments)
    if ranks > 1 and task.gpu:  # a conversion uses threads here
        arguments.insert(1, f"--nproc={ranks}")
    variables = {"OMP_NUM_THREADS": str(cores)} | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
    atomic_io.write_json(folder.record(task, "started"), {"host": socket.gethostname(), "ranks": ranks, "cores": cores})
    with nullcontext(sys.stderr) if foreground else log(folder, task, 0).open("a") as output:
        print(f"\n$ {shlex.join(['eddyline', *arguments])}", file=output, flush=True)
        return Child(
            task.name,
            arguments,
            folder.record(task, 0),
            variables,
            cwd=folder.plan["cwd"],
            stdout=output,
            stderr=output,
        )


if __name__ == "__main__":
    drive(JobFolder(Path(sys.argv[1])))
