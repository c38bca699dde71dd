"""Where a process stands in its job, as its launcher says."""

import os
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Placement:
    """One rank's place among all, and what its scheduler gave it."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    #: Where the ranks meet, as torch's init_method.
    endpoint: str | None = None
    #: Limits set by a scheduler or the user: this rank's threads, and its node's memory in bytes.
    threads: int | None = None
    memory: int | None = None
    #: Whether a scheduler gave the job GPUs, so that computing on the CPU would waste them.
    gpus_allocated: bool = False

    def node_memory(self) -> int:
        """The bytes that all ranks on this node may use together."""
        return min(self.memory or 1 << 62, psutil.virtual_memory().total)


def cores() -> frozenset[int]:
    """The cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def gpu_index(local_rank: int, visible: int) -> int:
    """A scheduler may show each task only its own GPU, which is then number 0 whatever the local rank."""
    return local_rank % visible
