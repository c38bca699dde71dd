"""`eddyline doctor`: what a node will use, what is wrong with it, and whether its ranks can work together."""

import os
import platform
import shutil
import socket
import statistics
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from datastore import InputError
from datastore.common.errors import Failure
from datastore.common.locking import describe_locking
from datastore.common.version import VERSION
from hpc.engine.config import Engine
from hpc.engine.placement import cores
from hpc.engine.stop import Stop
from jobs import output
from jobs.launch import environment, limits
from jobs.launch.child import PYTHON
from jobs.specs.base import ParallelJob, Place, Result

if TYPE_CHECKING:
    import torch

_GIB = 1 << 30
_MEETING_SECONDS = 120
_PROGRAM_SECONDS = 30
#: The all-reduce is about as large as a mid-sized network's gradients.
_ALL_REDUCE_MIB = 64
_ALL_REDUCE_REPEATS = 5
#: Asks for the library without starting MPI, which outside its launcher may abort the process.
_MPI_VERSION = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"


class NodeReport(BaseModel):
    """What one node has, as its first rank sees it. `cores` and `threads` are that rank's."""

    host: str
    eddyline: str
    python: str
    torch: str
    driver: str
    devices: list[str]
    precision: str
    cores: int
    threads: int
    memory_gib: float
    memory_limit: str
    deepspeed: bool
    mpi: str
    slurm: str
    launcher: str
    locking: str
    problems: list[str]


class AllReduce(BaseModel):
    """The median time of a sum over all ranks. The bus bandwidth is 2 (n - 1) / n times the bytes per second."""

    ranks: int
    backend: str
    mebibytes: int
    milliseconds: float
    bus_gigabytes_per_s: float


class Diagnosis(Result):
    """Every node's report, and all that is wrong."""

    nodes: list[NodeReport]
    all_reduce: AllReduce | None
    problems: list[str]

    def text(self) -> str:
        """The first node in full, and of each other only what differs."""
        first, *others = (node.model_dump(exclude={"problems"}) for node in self.nodes)
        parts = [output.fields(first)]
        parts += [output.fields({key: value for key, value in node.items() if value != first[key]}) for node in others]
        if found := self.all_reduce:
            parts.append(
                f"All {found.ranks} ranks met. An all-reduce of {found.mebibytes} MiB over {found.backend} took "
                f"{found.milliseconds:.1f} ms, a bus bandwidth of {found.bus_gigabytes_per_s:.2f} GB/s."
            )
        problems = "\n".join(f"PROBLEM {output.printable(problem)}" for problem in self.problems)
        return "\n\n".join([*parts, problems or "Nothing is wrong."])

    def failure(self) -> str | None:
        return f"{len(self.problems)} problem(s), the first: {self.problems[0]}" if self.problems else None


class DoctorJob(ParallelJob[Diagnosis]):
    """Examines each node that it runs on, and tries locking in `folder`."""

    command, positional = "doctor", ("folder",)
    resumable = False

    folder: Place = Path()

    def inputs(self) -> list[Path]:
        return [self.folder]

    def _work(self, stop: Stop) -> Diagnosis:
        if not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder on {socket.gethostname()}")
        from hpc.engine.process_group import ProcessGroup

        reports, all_reduce = [_examine(self.folder)], None
        if environment.launcher().size > 1:
            # The ranks meet on the CPU, so that a node with a broken GPU can still say so.
            with ProcessGroup(environment.rendezvous(), Engine(device="cpu", timeout=_MEETING_SECONDS)) as group:
                reports = group.allgather(reports[0])
                all_reduce = _time_all_reduce(on_gpus=all(r.devices != ["cpu"] and not r.problems for r in reports))
        nodes = list({report.host: report for report in reversed(reports)}.values())[::-1]
        problems = list(dict.fromkeys(f"{report.host}: {problem}" for report in reports for problem in report.problems))
        for name in ("eddyline", "torch"):
            if len(versions := {getattr(node, name) for node in nodes}) > 1:
                problems.append(f"the nodes have different versions of {name}: {', '.join(sorted(versions))}")
        return Diagnosis(nodes=nodes, all_reduce=all_reduce, problems=problems)

    def _combine(self, results: list[dict[str, Any]]) -> Diagnosis:
        return Diagnosis.model_validate(results[0])


def _examine(folder: Path) -> NodeReport:
    import torch

    from hpc.engine.devices import choose_dtype

    problems: list[str] = []
    placement, launcher, locking = environment.placement(), environment.launcher(), describe_locking(folder)
    driver = _ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    devices = _devices(driver, problems)
    device = torch.device("cpu" if devices == ["cpu"] else "cuda")
    if placement.gpus_allocated and environment.threads() == 1:
        problems.append("a rank with a GPU has one thread to prepare its batches; ask for more --cpus-per-task")
    if not locking.works:
        problems.append(locking.description)
    memory = placement.node_memory()
    sources = {limits.cgroup_memory(): "a control group", limits.slurm_memory(): "Slurm"}
    return NodeReport(
        host=socket.gethostname(),
        eddyline=VERSION,
        python=platform.python_version(),
        torch=f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"),
        driver=driver or "none",
        devices=devices,
        precision=str(choose_dtype("auto", device)).removeprefix("torch."),
        cores=len(cores()),
        threads=environment.threads(),
        memory_gib=round(memory / _GIB, 1),
        memory_limit=sources.get(memory, "none"),
        deepspeed=find_spec("deepspeed") is not None,
        mpi=_mpi(),
        slurm=_slurm(),
        launcher=f"{launcher.kind}, {launcher.size} rank(s)",
        locking=f"{folder.resolve()}: {locking.description}",
        problems=problems,
    )


def _ask(*command: str) -> str:
    """The first line that a program prints, or "" if it is absent, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PROGRAM_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""
    return " ".join(done.stdout.strip().partition("\n")[0].strip("\0").split())


def _devices(driver: str, problems: list[str]) -> list[str]:
    """The GPUs that torch can use, or ["cpu"]. This rank's own is tried with a small product."""
    import torch

    from hpc.engine.devices import choose_device, cuda_problem

    if reason := cuda_problem():
        if allocated := limits.gpus_allocated():
            problems.append(f"Slurm has allocated {allocated} GPU(s), but torch cannot use them: {reason}")
        elif driver and "CUDA_VISIBLE_DEVICES" not in os.environ:
            problems.append(f"this node has a GPU, but torch cannot use it: {reason}")
        return ["cpu"]
    try:
        ones = torch.ones(2, 2, device=choose_device("cuda", environment.placement()))
        (ones @ ones).sum().item()
    except RuntimeError as error:
        problems.append(f"torch cannot compute on the GPU: {' '.join(str(error).split())}")
        return ["cpu"]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{card.name} ({card.total_memory / _GIB:.0f} GiB)" for card in cards]


def _mpi() -> str:
    if find_spec("mpi4py") is None:
        return "mpi4py is not installed; only conversion on several tasks needs it"
    return _ask(*PYTHON, "-c", _MPI_VERSION) or "mpi4py finds no MPI library; conversion on several tasks needs one"


def _slurm() -> str:
    """From the environment alone: outside a job there may be no controller to ask."""
    if job := os.environ.get("SLURM_JOB_ID"):
        granted = f"{limits.count('SLURM_CPUS_ON_NODE') or '?'} core(s) and {limits.gpus_allocated()} GPU(s) here"
        return f"job {job} in partition {os.environ.get('SLURM_JOB_PARTITION', '?')}, with {granted}"
    return f"outside a job; sbatch is {shutil.which('sbatch') or 'not on the PATH'}"


def _time_all_reduce(on_gpus: bool) -> AllReduce:
    import torch
    import torch.distributed as dist

    size, backend = dist.get_world_size(), "nccl" if on_gpus else "gloo"
    group = dist.new_group(backend="nccl") if on_gpus else None
    values = torch.empty((_ALL_REDUCE_MIB << 20) // 4, dtype=torch.float32, device="cuda" if on_gpus else "cpu")
    _sum_over_ranks(values, group)  # the first also connects the ranks
    seconds = statistics.median(_sum_over_ranks(values, group) for _ in range(_ALL_REDUCE_REPEATS))
    return AllReduce(
        ranks=size,
        backend=backend,
        mebibytes=_ALL_REDUCE_MIB,
        milliseconds=1000 * seconds,
        bus_gigabytes_per_s=2 * (size - 1) / size * values.nbytes / seconds / 1e9,
    )


def _sum_over_ranks(values: "torch.Tensor", group: Any) -> float:
    """The seconds that one all-reduce takes. Its result is checked."""
    import torch.distributed as dist

    values.fill_(1)[0].item()  # reading a value waits for the device
    dist.barrier()
    began = time.perf_counter()
    dist.all_reduce(values, group=group)
    values[0].item()
    seconds = time.perf_counter() - began
    if not (values == dist.get_world_size()).all():
        raise Failure("an all-reduce gave a wrong sum, so the network or its library is faulty")
    return seconds
