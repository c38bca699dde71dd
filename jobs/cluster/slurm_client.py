"""Slurm's commands, run with the site's settings and without those of a job that we may be inside."""

import os
import shutil
import subprocess

from datastore import InputError
from jobs.cluster.profile import Profile
from jobs.cluster.scheduler import NoAnswer

_ANSWER_SECONDS = 120
#: Inside a job, the SLURM_ variables describe that job, apart from these.
_SITE = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_RESERVATION", "SLURM_WCKEY"}
_RANK = {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
#: A variable outranks an #SBATCH line. So these must go: the profile has taken them in, or the script decides them.
_DECIDED = {
    *("ACCOUNT", "PARTITION", "QOS", "CONSTRAINT", "CLUSTERS", "TIMELIMIT", "JOB_NAME", "ARRAY_INX", "SIGNAL"),
    *("OUTPUT", "ERROR", "OPEN_MODE", "NO_REQUEUE", "WAIT"),
}
_GPUS = {"GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"}
_MEMORY = {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"}


def environment(profile: Profile) -> dict[str, str]:
    """The variables under which Slurm's commands run for this profile. A queued job inherits them."""
    decided = _DECIDED | {name.upper().replace("-", "_") for name in profile.sbatch}
    if profile.gpus:
        decided |= _GPUS
    if profile.memory:
        decided |= _MEMORY
    # Filters such as SQUEUE_PARTITION would hide our own jobs from us.
    prefixes: tuple[str, ...] = ("SQUEUE_", "SCANCEL_", "SUBMITIT_")
    if "SLURM_JOB_ID" in os.environ:
        prefixes += ("SLURM_", "SLURMD_", "SRUN_")
    unwanted = _RANK | {f"SBATCH_{name}" for name in decided}
    unwanted |= {name for name in os.environ if name.startswith(prefixes)} - _SITE
    kept = {name: value for name, value in os.environ.items() if name not in unwanted}
    return kept | ({"SLURM_CLUSTERS": profile.clusters} if profile.clusters else {})


def call(profile: Profile, *command: str, script: str | None = None) -> str:
    """The output of a Slurm command. `script` is its input."""
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not on the PATH. Run this on a login node, or use --cluster local.")
    try:
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, env=environment(profile), timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gave no answer within {_ANSWER_SECONDS} s") from None
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise InputError(f"Slurm refuses the job: {reason}") if script else NoAnswer(f"{command[0]} failed: {reason}")
    return done.stdout
