"""A Slurm site's partitions and nodes, and the cores, memory and time that a stage gets there by default."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from datastore import InputError
from jobs.cluster.profile import Profile
from jobs.launch.stopping import minutes

DEFAULT_MINUTES = 240
#: For a task without a GPU. Conversion and CPU training both use threads.
DEFAULT_CORES = 4


def _fields(line: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", line))


def _limit(fields: dict[str, str], name: str) -> float:
    return int(fields[name]) if fields.get(name, "").isdecimal() else math.inf


@dataclass(frozen=True)
class Partition:
    """A partition's limits, and whether the site has chosen what comes with each GPU."""

    name: str
    default: bool
    max_minutes: float
    max_nodes: float
    #: For one job on one node. Memory is in MiB.
    max_cores: float
    max_memory: float
    max_memory_per_core: float
    gives_cores_per_gpu: bool
    gives_memory_per_gpu: bool

    @classmethod
    def parse(cls, line: str) -> Self:
        """From a line of `scontrol --oneliner show partitions`."""
        fields = _fields(line)
        return cls(
            name=fields["PartitionName"],
            default=fields["Default"] == "YES",
            max_minutes=math.inf if fields["MaxTime"] == "UNLIMITED" else minutes(fields["MaxTime"]),
            max_nodes=_limit(fields, "MaxNodes"),
            max_cores=_limit(fields, "MaxCPUsPerNode"),
            max_memory=_limit(fields, "MaxMemPerNode"),
            max_memory_per_core=_limit(fields, "MaxMemPerCPU"),
            gives_cores_per_gpu="DefCpuPerGPU" in line,
            gives_memory_per_gpu="DefMemPerGPU" in line,
        )


@dataclass(frozen=True)
class Node:
    """What jobs may use of one node. `memory` is in MiB, and `gpus` counts them by type ("" if they have none)."""

    partitions: list[str]
    features: list[str]
    cores: int
    memory: int
    gpus: dict[str, int]

    @classmethod
    def parse(cls, line: str) -> Self:
        """From a line of `scontrol --oneliner show nodes`."""
        fields = _fields(line)
        gpus = Counter[str]()
        for kind, number in re.findall(r"(?:^|,)gpu:(?:([\w.-]+):)?(\d+)(?=[(,]|$)", fields.get("Gres", "")):
            gpus[kind] += int(number)
        return cls(
            partitions=fields.get("Partitions", "").split(","),
            features=fields.get("AvailableFeatures", "").split(","),
            cores=int(fields.get("CPUEfctv", fields["CPUTot"])),
            memory=int(fields["RealMemory"]) - int(fields.get("MemSpecLimit", 0)),
            gpus=dict(gpus),
        )

    def suits(self, profile: Profile) -> bool:
        """Whether a stage could run here. A constraint with more than `&` in it is left to Slurm."""
        gpus = self.gpus.get(profile.gpu_type, 0) if profile.gpu_type else sum(self.gpus.values())
        features = (profile.constraint or "").split("&")
        plain = [feature for feature in features if re.fullmatch(r"[\w.-]+", feature)]
        return gpus >= profile.gpus and self.cores >= profile.tasks and set(plain) <= set(self.features)


@dataclass(frozen=True)
class Site:
    """The partitions and nodes of a cluster."""

    partitions: list[Partition]
    nodes: list[Node]

    @classmethod
    def ask(cls, scontrol: Callable[[str], str]) -> Self:
        """`scontrol` gives the listing of "partitions" or of "nodes", one to a line."""
        return cls(
            [Partition.parse(line) for line in scontrol("partitions").splitlines() if line.startswith("PartitionName")],
            [Node.parse(line) for line in scontrol("nodes").splitlines() if line.startswith("NodeName")],
        )

    def fit(self, profile: Profile) -> Profile:
        """The profile with its time, cores and memory filled in. Refuses what would stay queued for ever."""
        names = profile.partition.split(",") if profile.partition else None
        partitions = [found for found in self.partitions if (found.name in names if names else found.default)]
        if not partitions:  # sbatch will say what is wrong, or the site will choose one
            return profile.changed({"time": profile.time or DEFAULT_MINUTES})
        called = ",".join(found.name for found in partitions)
        longest = max(found.max_minutes for found in partitions)
        if profile.time and minutes(profile.time) > longest:
            raise InputError(
                f"the time {profile.time} is above partition {called}'s limit of {longest:g} minutes, so the job would "
                "never start. Ask for less: a job saves and requeues itself at its limit."
            )
        if profile.nodes > (most := max(found.max_nodes for found in partitions)):
            raise InputError(f"partition {called} gives a job at most {most} node(s), so this one would never start")
        nodes = [node for node in self.nodes if set(node.partitions) & set(called.split(",")) and node.suits(profile)]
        profile = profile.changed({"time": profile.time or int(min(DEFAULT_MINUTES, longest))})
        return _with_shares(profile, partitions, nodes) if nodes else profile


def _with_shares(profile: Profile, partitions: list[Partition], nodes: list[Node]) -> Profile:
    """A job with half of a node's GPUs gets half of its cores and memory, by the poorest node that it may land on."""
    options = profile.sbatch_options()
    cores_chosen = "cpus-per-gpu" in options or "cpus-per-task" in options
    memory_chosen = any(name.startswith("mem") and name != "mem-bind" for name in options)
    memory_chosen |= any(name.startswith("SBATCH_MEM_PER_") for name in os.environ)
    if profile.gpus:
        cores_chosen |= all(found.gives_cores_per_gpu for found in partitions)
        memory_chosen |= all(found.gives_memory_per_gpu for found in partitions)
    defaults: dict[str, int | str] = {}
    cores = profile.cpus_per_task or _cores_per_task(profile, partitions, nodes)
    if not cores_chosen:
        defaults["cpus_per_task"] = cores
    memory = _memory(profile, cores * profile.tasks, partitions, nodes)
    # A site that does not count memory leaves each node at 1 MiB.
    if not (profile.memory or memory_chosen) and memory > 1:
        defaults["memory"] = f"{memory}M"
    return profile.changed(defaults)


def _takes_whole_nodes(profile: Profile) -> bool:
    """With a value, as in `exclusive: user`, a node is still shared among some jobs."""
    return profile.sbatch.get("exclusive") is True


def _cores_per_task(profile: Profile, partitions: list[Partition], nodes: list[Node]) -> int:
    offers: list[float]
    if _takes_whole_nodes(profile):
        offers = [node.cores for node in nodes]
    elif profile.gpus:
        offers = [node.cores * profile.gpus / sum(node.gpus.values()) for node in nodes]
    else:
        offers = [DEFAULT_CORES * profile.tasks, *(node.cores for node in nodes)]
    return max(1, int(min(*offers, *(found.max_cores for found in partitions))) // profile.tasks)


def _memory(profile: Profile, cores: int, partitions: list[Partition], nodes: list[Node]) -> int:
    """MiB on each node, for a job that has `cores` there."""
    offers: list[float]
    if _takes_whole_nodes(profile):
        offers = [node.memory for node in nodes]
    elif profile.gpus:
        offers = [node.memory * profile.gpus / sum(node.gpus.values()) for node in nodes]
    else:
        offers = [node.memory * min(1, cores / node.cores) for node in nodes]
    return int(min(*offers, *(min(found.max_memory, found.max_memory_per_core * cores) for found in partitions)))
