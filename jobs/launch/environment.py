"""Finds this process's place from whatever started it: torchrun, deepspeed, mpiexec, srun, sbatch or nothing."""

import dataclasses
import math
import os
import socket
import subprocess
from typing import Literal, NamedTuple

import psutil

from datastore import InputError
from datastore.common.communicator import Communicator, SingleProcess
from hpc.engine.placement import Placement, cores
from jobs.launch import limits
from jobs.launch.limits import count

#: Set by --nproc for its ranks: where they meet.
ENDPOINT = "EDDYLINE_ENDPOINT"

Kind = Literal["torch", "mpi", "slurm", "none"]

# The variables that hold (rank, size, local rank). An inner launcher comes before one that may have started it.
# A batch script has SLURM_NTASKS but is one process; only a step has SLURM_STEP_NUM_TASKS.
_LAUNCHERS: list[tuple[Kind, str, str, str]] = [
    ("torch", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]


class Launcher(NamedTuple):
    """What started this process, and as which of how many ranks."""

    kind: Kind = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def launcher() -> Launcher:
    """Reads the launcher from the environment."""
    for kind, rank, size, local in _LAUNCHERS:
        if kind == "slurm" and _in_interactive_step():
            break
        if rank in os.environ and size in os.environ and (local in os.environ or kind == "torch"):
            return Launcher(kind, int(os.environ[rank]), int(os.environ[size]), int(os.environ.get(local, 0)))
    return Launcher()


def _in_interactive_step() -> bool:
    """Whether this runs at the prompt of `srun --pty bash`, or of any other program that was given nothing to run.

    Only the first task has the terminal. The others read an empty input and have already ended.
    """
    task = count("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or not task or not psutil.pid_exists(task):
        return False
    return all(word.startswith("-") for word in psutil.Process(task).cmdline()[1:])


def spawned() -> bool:
    """Whether this process is one of the ranks that --nproc started."""
    return ENDPOINT in os.environ


def _local_size() -> int:
    found = launcher()
    if found.kind == "slurm":
        return math.ceil(found.size / (count("SLURM_STEP_NUM_NODES") or 1))
    return count("LOCAL_WORLD_SIZE") or count("OMPI_COMM_WORLD_LOCAL_SIZE") or count("MPI_LOCALNRANKS") or 1


def _thread_limit() -> int | None:
    # torchrun sets OMP_NUM_THREADS=1 by itself, which would leave most cores idle.
    if (asked := count("OMP_NUM_THREADS")) and not (asked == 1 and "TORCHELASTIC_RUN_ID" in os.environ):
        return asked
    if granted := count("SLURM_CPUS_ON_NODE"):
        return max(1, min(granted // _local_size(), len(cores())))
    return None


def threads() -> int:
    """This process's share of the cores, for work that has no process group to ask."""
    return _thread_limit() or max(1, len(cores()) // _local_size())


def placement() -> Placement:
    """This process's rank and limits, for work in which the ranks never talk."""
    found = launcher()
    return Placement(
        rank=found.rank,
        size=found.size,
        local_rank=found.local_rank,
        threads=_thread_limit(),
        memory=limits.memory(),
        gpus_allocated=limits.gpus_allocated() > 0,
    )


def rendezvous() -> Placement:
    """The placement, with the endpoint at which its ranks form a process group."""
    found = launcher()
    if found.size == 1 or spawned():
        return dataclasses.replace(placement(), endpoint=os.environ.get(ENDPOINT))
    host, port = os.environ.get("MASTER_ADDR"), count("MASTER_PORT")
    if found.kind == "mpi" and not (host and port):
        host, port = mpi_world().allgather((socket.gethostname(), _free_port()) if found.rank == 0 else None)[0]
    if found.kind == "slurm":
        listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        host = host or subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split()[0]
        port = port or slurm_port(*(count(f"SLURM_{name}") or 0 for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")))
    if not (host and port):
        raise InputError(f"WORLD_SIZE is {found.size}, but MASTER_ADDR and MASTER_PORT do not say where the ranks meet")
    address = f"[{host}]" if ":" in host else host
    return dataclasses.replace(placement(), endpoint=f"tcp://{address}:{port}")


def slurm_port(job: int, step: int, restart: int) -> int:
    """Differs between jobs that share a node, and lies below the ports that Linux hands out by itself.

    The number of ports is prime, so 12,007 jobs in a row all get different ones.
    """
    return 20000 + (job * 61 + step * 7 + restart) % 12007


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def mpi_world() -> Communicator:
    """The MPI ranks that were started together, checked against what the launcher says."""
    size = launcher().size
    if size == 1:
        return SingleProcess()
    from hpc.engine.request import require

    require("mpi4py", "mpi", f"running as {size} MPI tasks")
    try:
        from mpi4py import MPI
    except (RuntimeError, ImportError) as error:
        raise InputError(
            f"mpi4py finds no MPI library. Load your site's MPI module. ({str(error).splitlines()[0]})"
        ) from error
    if MPI.COMM_WORLD.size != size:
        raise InputError(
            f"{size} tasks were started, but MPI sees {MPI.COMM_WORLD.size}, so each would do all the work. Use "
            "`srun --mpi=pmi2`, or the mpiexec of the MPI library that mpi4py loads."
        )
    return MPI.COMM_WORLD
