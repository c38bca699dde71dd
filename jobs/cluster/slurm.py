"""The Slurm scheduler: scripts and submission through submitit, and one squeue call for the state of everything."""

import math
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common.errors import Failure
from jobs.child import PYTHON
from jobs.cluster.folder import JobFolder, Task, stages
from jobs.launch import minutes

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
POLL_SECONDS = 30.0


def _call(*command: str, script: str | None = None) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not on the PATH. Run this on a login node, or use --cluster local.")
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise InputError(f"Slurm refuses the job: {reason}") if script else Failure(f"{command[0]} failed: {reason}")
    return done.stdout


def _job_name(plan: dict[str, Any], stage: str) -> str:
    return f"{stage}-{plan['id']}"


def _executor(folder: JobFolder, plan: dict[str, Any], task: Task, dependency: str | None) -> Any:
    import submitit

    profile, resources = plan["profile"], task.resources
    limit = math.ceil(minutes(resources["time"]))
    delay = profile["signal_delay"] or min(300, 20 * limit)
    if delay >= 60 * limit:
        raise InputError(f"signal_delay={delay} s leaves nothing of a {limit}-minute limit")
    srun = ["--kill-on-bad-exit=1", *profile["srun"]]
    srun += [f"--mpi={profile['mpi']}"] * (task.command == "data convert" and task.ranks > 1)
    # From Slurm 22.05, srun no longer takes this from sbatch.
    srun += [f"--cpus-per-task={resources['cpus_per_task']}"] * bool(resources["cpus_per_task"])
    executor = submitit.SlurmExecutor(folder.logs, python=shlex.join(PYTHON))
    executor.update_parameters(
        job_name=_job_name(plan, task.stage),
        time=limit,
        signal_delay_s=delay,
        nodes=resources["nodes"],
        ntasks_per_node=resources["tasks_per_node"],
        gpus_per_node=resources["gpus_per_node"] or None,
        cpus_per_task=resources["cpus_per_task"],
        mem=resources["memory"],
        partition=resources["partition"],
        array_parallelism=resources["throttle"],
        **{key: profile[key] for key in ("account", "qos", "constraint", "setup")},
        dependency=dependency,
        wckey=None,
        stderr_to_stdout=True,
        srun_args=srun,
        additional_parameters={"requeue": True, "kill_on_invalid_dep": "yes", **profile["sbatch"]},
    )
    return executor


def check(folder: JobFolder, plan: dict[str, Any]) -> list[str]:
    """Each stage's script, after Slurm has said that it would accept it."""
    from submitit.helpers import clean_env

    if not str(folder.path).isprintable() or set(str(folder.path)) & set("%\\'\""):
        raise InputError(
            f"Slurm cannot write logs under {str(folder.path)!r}: no %, quote, \\ or line break. Pass another --dir."
        )
    limit, scripts = _array_limit(), []
    for tasks in stages(plan).values():
        executor = _executor(folder, plan, tasks[0], None)
        if len(tasks) > 1 and limit > 1:
            executor.parameters["map_count"] = min(len(tasks), limit)
        script = executor._make_submission_file_text(executor._submitit_command_str, "")
        with clean_env():
            _call("sbatch", "--test-only", script=script)
        about = f"# Stage {tasks[0].stage}: {len(tasks)} task(s), after: {', '.join(tasks[0].after) or 'nothing'}"
        scripts.append(f"{script}{about}\n# First task: {['eddyline', *tasks[0].arguments]!r}\n")
    return scripts


def _array_limit() -> int:
    settings = _call("scontrol", "show", "config")
    return max(1, min(map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", settings)), default=1001))


def queue(folder: JobFolder, wanted: list[Task], active: list[Task]) -> None:
    """Submits `wanted` stage by stage. Each waits for the new and the still `active` tasks of the stages before it."""
    from submitit.core.utils import FailedJobError
    from submitit.helpers import clean_env

    from jobs.cluster.worker import run_task

    for task in wanted:
        folder.forget(task)
    limit, ids = _array_limit(), folder.ids()
    awaited = {stage: [ids[task.name] for task in active if task.stage == stage] for stage in folder.stages}
    for stage in folder.stages:
        tasks, previous = [task for task in wanted if task.stage == stage], None
        for first in range(0, len(tasks), limit):
            names = [task.name for task in tasks[first : first + limit]]
            before = [job for other in tasks[0].after for job in awaited[other]]
            # Pieces of one array run in turn, so that the throttle holds for the whole.
            conditions = [f"afterok:{':'.join(before)}"] * bool(before) + [f"afterany:{previous}"] * bool(previous)
            executor = _executor(folder, folder.plan, tasks[0], ",".join(conditions) or None)
            try:
                with clean_env():
                    jobs = executor.map_array(run_task, [str(folder.path)] * len(names), names)
            except FailedJobError as error:
                raise Failure(
                    f"Slurm refused stage {stage}: {' '.join(str(error).split())} `eddyline retry` queues the rest."
                ) from error
            folder.add_ids({name: job.job_id for name, job in zip(names, jobs, strict=True)})
            previous = jobs[0].job_id.partition("_")[0]
            awaited[stage].append(previous)


def poll(folder: JobFolder) -> dict[str, tuple[str, str]]:
    """(pending, running or ended; Slurm's reason or state) for each task that Slurm still remembers."""
    ids = folder.ids()
    if not ids:
        return {}
    names = ",".join(_job_name(folder.plan, stage) for stage in folder.stages)
    listing = _call("squeue", "--noheader", "--all", "--array", "--states=all", f"--name={names}", "--format=%i|%T|%r")
    known = {}
    for job, state, reason in (line.split("|", 2) for line in listing.splitlines()):
        if state in _ENDED or reason == "DependencyNeverSatisfied":
            known[job] = ("ended", state)
        else:
            known[job] = ("pending", reason) if state.startswith(("PENDING", "REQUEUE")) else ("running", "")
    return {name: known[job] for name, job in ids.items() if job in known}


def stop(folder: JobFolder, tasks: Sequence[Task]) -> None:
    """Cancels later stages first, so that none starts in the meantime."""
    ids = folder.ids()
    if jobs := [ids[task.name] for task in reversed(tasks) if task.name in ids]:
        _call("scancel", "--quiet", *jobs)


def log(folder: JobFolder, task: Task, rank: int) -> Path:
    return folder.logs / f"{folder.ids().get(task.name)}_{rank}_log.out"
