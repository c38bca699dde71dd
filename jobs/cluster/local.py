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
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from datastore import InputError
from datastore.common import atomic_io, locking
from datastore.common.errors import Failure
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Plan, Task
from jobs.cluster.scheduler import Seen
from jobs.launch import environment, stopping
from jobs.launch.child import PYTHON, Child, finding_eddyline, importing_from, signal_all

POLL_SECONDS = (0.5, 1.0)
_TICK_SECONDS = 0.05


def _lock(folder: JobFolder) -> Path:
    return folder.path / ".driver"


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("nvidia-smi"):
        return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name not in ("", "-1")]
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [word for word in listing.stdout.split() if word.startswith("GPU-")]


def prepare(folder: JobFolder, plan: Plan) -> list[str]:
    """Each task's command. Resources are shared out only when the tasks start."""
    return [shlex.join(["eddyline", *task.arguments]) for stage in plan.stages for task in stage.tasks]


def queue(folder: JobFolder, wanted: list[Task], active: list[Task]) -> None:
    """Starts the background process, which runs every task that is not done."""
    if locking.is_locked(_lock(folder)):
        raise InputError(f"{folder.path} is still running. Wait for it, or cancel it, and then retry.")
    with (folder.logs / "driver.log").open("a") as log:
        driver = subprocess.Popen(
            [*PYTHON, "-m", __name__, str(folder.path)],
            env=os.environ | finding_eddyline(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    with driver.stdout or nullcontext() as ready:
        if not (ready and ready.readline()):
            raise Failure(f"the local scheduler did not start; see {log.name}")


def poll(folder: JobFolder) -> dict[str, Seen]:
    """The tasks that the background process has yet to finish."""
    if not locking.is_locked(_lock(folder)):
        return {}
    unfinished = [task for task in folder.tasks.values() if not folder.record(task, 0).exists()]
    return {task.name: Seen("running" if folder.record(task, "started").exists() else "pending") for task in unfinished}


def stop(folder: JobFolder, tasks: Sequence[Task]) -> None:
    """The driver sees the folder's cancellation by itself, from any machine."""


def log(folder: JobFolder, task: Task, rank: int) -> Path:
    """All ranks of a task share one log."""
    return folder.logs / f"{task.name}.log"


@dataclass
class _Slot:
    """What a running task holds."""

    task: Task
    ranks: int
    cores: int
    gpus: list[str]


class _Driver:
    def __init__(self, folder: JobFolder, foreground: bool) -> None:
        self.folder, self.foreground = folder, foreground
        self.cores, self.gpus = environment.threads(), _gpus()
        self.running: dict[Child, _Slot] = {}

    def slot(self, task: Task, ready: int) -> _Slot | None:
        """A task's share of the machine while `ready` tasks could start, or None if that is not free yet."""
        stage, held = self.folder.stages[task.stage], self.running.values()
        asked, on_gpu = stage.resources, stage.gpu and bool(self.gpus)
        ranks = min(asked.ranks, self.cores, len(self.gpus) if on_gpu else self.cores)
        fair = self.cores // min(ready + len(held), asked.throttle)
        cores = min(self.cores, ranks * asked.cpus_per_task if asked.cpus_per_task else max(ranks, fair))
        free_gpus = [gpu for gpu in self.gpus if not any(gpu in other.gpus for other in held)]
        if cores + sum(other.cores for other in held) > self.cores or (on_gpu and ranks > len(free_gpus)):
            return None
        if sum(other.task.stage == task.stage for other in held) >= asked.throttle:
            return None
        return _Slot(task, ranks, cores, free_gpus[:ranks] if on_gpu else [])

    def start(self, slot: _Slot) -> None:
        folder, task = self.folder, slot.task
        # A conversion uses threads here.
        nproc = [f"--nproc={slot.ranks}"] if slot.ranks > 1 and folder.stages[task.stage].gpu else []
        command, *rest = folder.arguments(task)
        variables = importing_from(folder.plan.import_path) | {"OMP_NUM_THREADS": str(slot.cores)}
        if slot.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
        started = {"host": socket.gethostname(), "ranks": slot.ranks, "cores": slot.cores}
        atomic_io.write_json(folder.record(task, "started"), started)
        with nullcontext(sys.stderr) if self.foreground else log(folder, task, 0).open("a") as output:
            print(f"\n$ {shlex.join(['eddyline', *task.arguments, *nproc])}", file=output, flush=True)
            options = {"cwd": folder.plan.cwd, "stdout": output, "stderr": output}
            child = Child(task.name, [command, *nproc, *rest], folder.record(task, 0), variables, **options)
        self.running[child] = slot


def drive(folder: JobFolder, foreground: bool = False) -> None:
    """Runs every task that is not done, until all have ended or the rest wait on a failure."""
    driver = _Driver(folder, foreground)
    with (
        stopping.forwarding(lambda number: signal_all(list(driver.running), number)) as received,
        locking.locked(_lock(folder), f"{folder.path} is already running"),
    ):
        waiting = {name: task for name, task in folder.tasks.items() if not folder.done(task)}
        unfinished = Counter(task.stage for task in waiting.values())
        for task in waiting.values():
            folder.forget(task)
        if not foreground:
            print("ready", flush=True)
        while True:
            if folder.cancelled() and not received:
                signal.raise_signal(signal.SIGTERM)
            released = {stage.name for stage in folder.plan.stages if not any(map(unfinished.get, stage.after))}
            ready = [] if received else [task for task in waiting.values() if task.stage in released]
            for started, task in enumerate(ready):
                if not (slot := driver.slot(task, len(ready) - started)):
                    break
                del waiting[task.name]
                driver.start(slot)
            if not driver.running:
                return
            time.sleep(_TICK_SECONDS)
            for child in list(driver.running):
                if outcome := child.poll():
                    task = driver.running.pop(child).task
                    if received and not folder.record(task, 0).exists():
                        outcome.secondary = True  # our own signal ended it
                    outcome.write(folder.record(task, 0))
                    if outcome.state == "done":
                        unfinished[task.stage] -= 1


if __name__ == "__main__":
    drive(JobFolder(Path(sys.argv[1])))
