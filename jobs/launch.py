"""Finds this process's place from whatever started it: torchrun, deepspeed, mpiexec, srun, sbatch or nothing."""

import dataclasses
import os
import re
import signal
import socket
import subprocess
import time
from typing import Any

from datastore import InputError
from datastore.common.communicator import Communicator, SingleProcess
from hpc.engine.placement import Placement, cores
from hpc.engine.stop import SIGNALS, Stop

#: Set by --nproc for its ranks: where they meet.
ENDPOINT = "EDDYLINE_ENDPOINT"

# The variables that hold (rank, size, local rank). An inner launcher comes before one that may have started it.
# A batch script has SLURM_NTASKS but is one process; only a step has SLURM_STEP_NUM_TASKS.
_LAUNCHERS = [
    ("torch", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]


def _launcher() -> tuple[str, int, int, int]:
    for kind, rank, size, local in _LAUNCHERS:
        if rank in os.environ and size in os.environ and (local in os.environ or kind == "torch"):
            return kind, int(os.environ[rank]), int(os.environ[size]), int(os.environ.get(local, 0))
    return "none", 0, 1, 0


def rank_and_size() -> tuple[int, int]:
    return _launcher()[1:3]


def spawned() -> bool:
    return ENDPOINT in os.environ


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) or None if value.isdigit() else None


def _local_size() -> int:
    kind, _, size, _ = _launcher()
    if kind == "slurm":
        return -(-size // (_number("SLURM_STEP_NUM_NODES") or 1))
    return _number("LOCAL_WORLD_SIZE") or _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _number("MPI_LOCALNRANKS") or 1


def _thread_limit() -> int | None:
    # torchrun sets OMP_NUM_THREADS=1 by itself, which would leave most cores idle.
    if (asked := _number("OMP_NUM_THREADS")) and not (asked == 1 and "TORCHELASTIC_RUN_ID" in os.environ):
        return asked
    if granted := _number("SLURM_CPUS_ON_NODE"):
        return max(1, min(granted // _local_size(), len(cores())))
    return None


def threads() -> int:
    """This process's share of the cores, for work that has no process group to ask."""
    return _thread_limit() or max(1, len(cores()) // _local_size())


def placement() -> Placement:
    _, rank, size, local_rank = _launcher()
    per_cpu = (_number("SLURM_MEM_PER_CPU") or 0) * (_number("SLURM_CPUS_ON_NODE") or 0)
    megabytes = _number("SLURM_MEM_PER_NODE") or per_cpu
    return Placement(rank, size, local_rank, None, _thread_limit(), megabytes << 20 if megabytes else None)


def meeting() -> Placement:
    """The placement, with the endpoint at which its ranks form a process group."""
    kind, rank, size, _ = _launcher()
    if size == 1 or spawned():
        return dataclasses.replace(placement(), endpoint=os.environ.get(ENDPOINT))
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if kind == "mpi" and not (host and port):
        host, port = team().allgather((socket.gethostname(), _free_port()) if rank == 0 else None)[0]
    if kind == "slurm":
        listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        host = host or subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split()[0]
        port = port or slurm_port(*(_number(f"SLURM_{name}") or 0 for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")))
    if not (host and port):
        raise InputError(f"WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT do not say where the ranks meet")
    return dataclasses.replace(placement(), endpoint=f"tcp://{f'[{host}]' if ':' in host else host}:{port}")


def slurm_port(job: int, step: int, restart: int) -> int:
    """Differs between jobs that share a node, and lies below the ports that Linux hands out by itself."""
    return 20000 + (job * 61 + step * 7 + restart) % 12007


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def team() -> Communicator:
    """The MPI ranks that were started together, checked against what the launcher says."""
    from hpc.engine.request import require

    size = rank_and_size()[1]
    if size == 1:
        return SingleProcess()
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


def single(command: str) -> None:
    if (size := rank_and_size()[1]) > 1:
        raise InputError(f"`{command}` runs as one process, but {size} were started")


def minutes(text: Any) -> float:
    """A time in Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?:\.\d+)?)(?::(\d+))?(?::(\d+))?", str(text))
    if not match:
        raise InputError(f"{text!r} is not a time. Write minutes, H:MM:SS or D-H:MM:SS.")
    days, first, second, third = (float(part or 0) for part in match.groups())
    return days * 1440 + first * 60 + second + third / 60 if match[1] or match[4] else first + second / 60


def stop_flag(time_limit: str | None = None) -> Stop:
    """Arms the stop signals, with the earlier of the user's deadline and Slurm's (which it gives from 23.02)."""
    deadlines = [_number("SLURM_JOB_END_TIME"), time.time() + 60 * minutes(time_limit) if time_limit else None]
    return Stop(min(filter(None, deadlines), default=None)).arm()


def die_on_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
