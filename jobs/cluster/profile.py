"""A cluster's profile, and the resources that a stage may ask for. docs/clusters.md describes each field."""

import os
import re
import shutil
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from datastore import InputError
from datastore.common.settings import Settings
from jobs import recipes
from jobs.launch.stopping import minutes

#: Options of sbatch and srun that ask for GPUs, describe the nodes that have them, or rest on their QOS.
_GPU_OPTIONS = re.compile(
    r"gres.*|.*gpu.*|cpus-per-task|mem|mem-per-cpu|exclusive|constraint|qos|time|nodelist|reservation"
)
#: Variables through which a site or a user gives sbatch its defaults, and the field that each fills.
_SITE_DEFAULTS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_CONSTRAINT": "constraint",
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_CLUSTERS": "clusters",
}


def _plain(text: str) -> str:
    if not text.isprintable() or set(text) & set("'\"\\"):
        raise ValueError("quotes, backslashes and line breaks cannot be passed in an #SBATCH line")
    return text


def _time(text: str) -> str:
    try:
        if minutes(text) >= 1:
            return text
    except InputError as error:
        raise ValueError(str(error)) from None
    raise ValueError("Slurm's shortest time limit is one minute")


def _gpus(value: int | str) -> int | str:
    if not re.fullmatch(r"\d+|[\w.-]+:[1-9]\d*", str(value), re.ASCII):
        raise ValueError("write a number, or a type and a number, as in a100:2")
    return value if ":" in str(value) else int(value)


Plain = Annotated[str, AfterValidator(_plain)]
Time = Annotated[str, AfterValidator(_time)]
#: `site` asks for no memory, for sites that derive it from the cores and refuse any request.
Memory = Annotated[str, Field(pattern=r"^(\d+[KMGT]?B?|site)$")]
Sbatch = dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Literal[True] | Plain]


class Resources(Settings):
    """What `submit` and a pipeline's stage can ask for. Cores, memory and time default to what the partition has."""

    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt | None = None
    gpus_per_node: Annotated[int | str, AfterValidator(_gpus)] = 0
    cpus_per_task: PositiveInt | None = None
    memory: Memory | None = None
    time: Time | None = None
    partition: Plain | None = None
    throttle: PositiveInt = 64

    @property
    def gpus(self) -> int:
        """The number of GPUs on each node."""
        return int(str(self.gpus_per_node).rpartition(":")[2])

    @property
    def gpu_type(self) -> str:
        """Slurm's name for the kind of GPU, or "" for any."""
        return str(self.gpus_per_node).rpartition(":")[0]

    @property
    def tasks(self) -> int:
        """The number of processes on each node."""
        return self.tasks_per_node or self.gpus or 1

    @property
    def ranks(self) -> int:
        """The number of processes in all."""
        return self.nodes * self.tasks


class CpuStages(Settings):
    """What stages without a GPU ask for instead."""

    partition: Plain | None = None
    account: Plain | None = None
    qos: Plain | None = None
    constraint: Plain | None = None
    cpus_per_task: PositiveInt | None = None
    memory: Memory | None = None
    time: Time | None = None
    sbatch: Sbatch = Field(default={})


class Profile(Resources):
    """A scheduler, and how to ask it for resources."""

    scheduler: Literal["slurm", "local"] = "slurm"
    clusters: Plain | None = None
    account: Plain | None = None
    qos: Plain | None = None
    constraint: Plain | None = None
    cpu_partition: Plain | None = None
    cpu: CpuStages = Field(default_factory=CpuStages)
    setup: list[str] = Field(default=[])
    sbatch: Sbatch = Field(default={})
    srun: list[str] = Field(default=[])
    mpi: Plain = "pmi2"
    signal_delay: PositiveInt | None = None
    max_restarts: NonNegativeInt = 3

    def changed(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values, which are checked."""
        return self.parse(self.model_dump() | dict(values), "resources")

    def sbatch_options(self) -> dict[str, Literal[True] | str]:
        """The extra options, spelled as sbatch spells them."""
        return {name.replace("_", "-"): value for name, value in self.sbatch.items()}

    def without_gpus(self) -> Self:
        """The profile for a stage that uses no GPU. What was chosen for the GPU nodes is left out."""
        own, options = self.cpu.model_dump(exclude_defaults=True), self.sbatch_options()
        if not (self.gpus or self.cpu_partition or own or any(re.match("gres|gpus", name) for name in options)):
            return self
        values: dict[str, Any] = dict.fromkeys(("qos", "constraint", "cpus_per_task", "memory"))
        values |= {"gpus_per_node": 0, "partition": self.cpu_partition or self.partition}
        values["srun"] = _without_gpu_options(self.srun)
        shared = {name: value for name, value in options.items() if not _GPU_OPTIONS.fullmatch(name)}
        return self.changed(values | own | {"sbatch": shared | self.cpu.sbatch})


def _without_gpu_options(words: list[str]) -> list[str]:
    """An option's value may be a word of its own, which goes or stays with it."""
    kept, wanted = [], True
    for word in words:
        if word.startswith("-"):
            wanted = not _GPU_OPTIONS.fullmatch(word.lstrip("-").split("=")[0])
        if wanted:
            kept.append(word)
    return kept


def load_profile(name: str | None) -> Profile:
    """The profile in a file, or `local` or `slurm`. The shell's defaults for sbatch fill what it leaves open."""
    if name is None and shutil.which("sbatch"):
        raise InputError(
            "this machine has Slurm, so it may be a login node. Pass --cluster slurm or a profile; --cluster local "
            "runs the work right here."
        )
    path = recipes.find(name or "local", ["clusters"])
    site = {field: os.environ[variable] for variable, field in _SITE_DEFAULTS.items() if os.environ.get(variable)}
    return Profile.parse(site | recipes.read_yaml(path), str(path))
