"""The Slurm scheduler: scripts and submission through submitit, and one squeue call for the state of everything."""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from datastore import InputError
from datastore.common.errors import Failure
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Plan, Stage, Task
from jobs.cluster.profile import Profile
from jobs.cluster.scheduler import Seen
from jobs.cluster.site import DEFAULT_MINUTES, Site
from jobs.cluster.slurm_client import call, environment
from jobs.cluster.worker import run_task
from jobs.launch import host
from jobs.launch.child import PYTHON, checkout
from jobs.launch.stopping import minutes

if TYPE_CHECKING:
    from submitit import SlurmExecutor

POLL_SECONDS = (5.0, 60.0)
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}
#: A job is warned a third of its time limit ahead, but no earlier than this.
_LONGEST_WARNING_SECONDS = 300
#: Slurm's own MaxArraySize.
_DEFAULT_ARRAY_LIMIT = 1001


def _job_name(plan: Plan, stage: str) -> str:
    return f"{stage}-{plan.id}"


def _executor(folder: JobFolder, plan: Plan, stage: Stage, dependency: str | None = None) -> "SlurmExecutor":
    from submitit import SlurmExecutor

    asked = stage.resources
    limit = math.ceil(minutes(asked.time)) if asked.time else DEFAULT_MINUTES
    delay = asked.signal_delay or min(_LONGEST_WARNING_SECONDS, 60 * limit // 3)
    if delay >= 60 * limit:
        raise InputError(f"signal_delay={delay} s leaves nothing of a {limit}-minute limit")
    # Under a site's SBATCH_EXPORT=NONE, srun would drop what the setup lines have prepared.
    srun = ["--kill-on-bad-exit=1", "--export=ALL", *asked.srun]
    if stage.command == "data convert" and asked.ranks > 1:
        srun.append(f"--mpi={asked.mpi}")
    if asked.cpus_per_task:  # from Slurm 22.05, srun no longer takes this from sbatch
        srun.append(f"--cpus-per-task={asked.cpus_per_task}")
    setup = list(asked.setup)
    if root := checkout():
        setup.append(f'export PYTHONPATH={shlex.quote(root)}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    executor = SlurmExecutor(folder.logs, python=shlex.join(PYTHON))
    executor.update_parameters(
        job_name=_job_name(plan, stage.name),
        time=limit,
        signal_delay_s=delay,
        nodes=asked.nodes,
        ntasks_per_node=asked.tasks,
        gpus_per_node=asked.gpus_per_node or None,
        cpus_per_task=asked.cpus_per_task,
        mem=None if asked.memory == "site" else asked.memory,
        partition=asked.partition,
        array_parallelism=asked.throttle,
        account=asked.account,
        qos=asked.qos,
        constraint=asked.constraint,
        setup=setup,
        dependency=dependency,
        wckey=None,
        stderr_to_stdout=True,
        srun_args=srun,
        additional_parameters={"requeue": True, "kill_on_invalid_dep": "yes", **asked.sbatch},
    )
    return executor


def prepare(folder: JobFolder, plan: Plan) -> list[str]:
    """Fits each stage to its partition, and gives its script once Slurm has said that it would accept it."""
    if not str(folder.path).isprintable() or set(str(folder.path)) & set("%\\'\""):
        raise InputError(
            f"Slurm cannot write logs under {str(folder.path)!r}: no %, quote, \\ or line break. Pass another --dir."
        )
    config = _config(plan.profile)

    def listing(what: str) -> str:
        hidden = re.search(rf"^PrivateData\s*=.*\b{what}\b", config, re.M)
        return "" if hidden else call(plan.profile, "scontrol", "--all", "--oneliner", "show", what)

    site, limit, scripts = Site.ask(listing), _array_limit(config), []
    for stage in plan.stages:
        stage.resources = site.fit(stage.resources)
        executor = _executor(folder, plan, stage)
        if len(stage.tasks) > 1 and limit > 1:
            executor.parameters["map_count"] = min(len(stage.tasks), limit)
        script = executor._make_submission_file_text(executor._submitit_command_str, "")
        call(stage.resources, "sbatch", "--test-only", script=script)
        about = f"# Stage {stage.name}: {len(stage.tasks)} task(s), after: {', '.join(stage.after) or 'nothing'}"
        scripts.append(f"{script}{about}\n# First task: {['eddyline', *stage.tasks[0].arguments]!r}\n")
    return scripts


def _config(profile: Profile) -> str:
    return call(profile, "scontrol", "show", "config")


def _array_limit(config: str) -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))


def queue(folder: JobFolder, wanted: list[Task], active: list[Task]) -> None:
    """Submits `wanted` stage by stage. Each waits for the new and the still `active` tasks of the stages before it."""
    for task in wanted:
        folder.forget(task)
    limit, ids = _array_limit(_config(folder.plan.profile)), folder.ids()
    awaited = {stage: [ids[task.name] for task in active if task.stage == stage] for stage in folder.stages}
    for stage in folder.plan.stages:
        names = [task.name for task in wanted if task.stage == stage.name]
        before = [job for other in stage.after for job in awaited[other]]
        conditions = [f"afterok:{':'.join(before)}"] if before else []
        turn: list[str] = []
        for first in range(0, len(names), limit):
            array = _submit(folder, stage, names[first : first + limit], ",".join(conditions + turn))
            awaited[stage.name].append(array)
            turn = [f"afterany:{array}"]  # pieces of one array run in turn, so that the throttle holds for the whole


def _submit(folder: JobFolder, stage: Stage, names: list[str], dependency: str) -> str:
    """Queues these tasks as one array, and gives its id."""
    from submitit.core.utils import FailedJobError

    executor = _executor(folder, folder.plan, stage, dependency or None)
    try:
        with host.environment(environment(stage.resources)):  # submitit takes no environment of its own
            jobs = executor.map_array(run_task, [str(folder.path)] * len(names), names)
    except FailedJobError as error:
        reason = " ".join(str(error).split())
        raise Failure(f"Slurm refused stage {stage.name}: {reason} `eddyline retry` queues the rest.") from error
    folder.add_ids({name: job.job_id for name, job in zip(names, jobs, strict=True)})
    return jobs[0].job_id.partition("_")[0]


def poll(folder: JobFolder) -> dict[str, Seen]:
    """Each task that Slurm still remembers."""
    ids = folder.ids()
    if not ids:
        return {}
    names = ",".join(_job_name(folder.plan, stage) for stage in folder.stages)
    options = ["--noheader", "--all", "--array", "--states=all", f"--name={names}", "--format=%i|%T|%r"]
    known = {}
    # For a named cluster, squeue adds a line with that name.
    for job, state, reason in re.findall(r"^(\S+?)\|(\w+)\|(.*)$", call(folder.plan.profile, "squeue", *options), re.M):
        if state in _ENDED or reason == "DependencyNeverSatisfied":
            known[job] = Seen("ended", state)
        elif state.startswith(("PENDING", "REQUEUE")):
            known[job] = Seen("pending", "" if reason == "None" else reason)
        else:
            known[job] = Seen("running")
    return {name: known[job] for name, job in ids.items() if job in known}


def stop(folder: JobFolder, tasks: Sequence[Task]) -> None:
    """Cancels later stages first, so that none starts in the meantime."""
    ids = folder.ids()
    if jobs := [ids[task.name] for task in reversed(tasks) if task.name in ids]:
        call(folder.plan.profile, "scancel", "--quiet", *jobs)


def log(folder: JobFolder, task: Task, rank: int) -> Path:
    """Where submitit has srun put one rank's output."""
    return folder.logs / f"{folder.ids().get(task.name)}_{rank}_log.out"
