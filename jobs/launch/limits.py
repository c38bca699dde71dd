"""What a scheduler or a container lets this node's processes use."""

import os
from pathlib import Path

_MIB = 1 << 20


def count(name: str) -> int | None:
    """An environment variable's value, if it is a whole number above 0."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and int(value) else None


def gpus_allocated() -> int:
    """How many GPUs Slurm has given the job on this node, whether or not they work."""
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return count("SLURM_GPUS_ON_NODE") or (len(listed.split(",")) if listed else 0)


def memory() -> int | None:
    """The bytes that the job may use on this node, or None if nothing limits them."""
    return min(filter(None, (slurm_memory(), cgroup_memory())), default=None)


def slurm_memory() -> int | None:
    """The bytes that Slurm has granted on this node, by --mem, --mem-per-gpu or --mem-per-cpu."""
    per_gpu = (count("SLURM_MEM_PER_GPU") or 0) * gpus_allocated()
    per_cpu = (count("SLURM_MEM_PER_CPU") or 0) * (count("SLURM_CPUS_ON_NODE") or 0)
    mebibytes = per_gpu or count("SLURM_MEM_PER_NODE") or per_cpu
    return mebibytes * _MIB if mebibytes else None


def cgroup_memory(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The tightest memory limit, in bytes, of this process's control group and the groups above it (v1 or v2)."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files.append(mount / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(mount / "memory" / folder / "memory.limit_in_bytes")
    values = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return min((int(value) for value in values if value != "max"), default=None)
