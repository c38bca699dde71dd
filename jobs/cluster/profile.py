"""A cluster's profile, and the resources that a stage may ask for. docs/clusters.md describes each field."""

import shutil
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from datastore import InputError
from datastore.common.settings import Settings
from jobs import recipes
from jobs.launch import minutes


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


Plain = Annotated[str, AfterValidator(_plain)]


class Resources(Settings):
    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt | None = None
    gpus_per_node: NonNegativeInt = 0
    cpus_per_task: PositiveInt | None = None
    memory: str | None = Field(None, pattern=r"^\d+[KMGT]?B?$")
    time: Annotated[str, AfterValidator(_time)] = "4:00:00"
    partition: Plain | None = None
    throttle: PositiveInt = 64


class Profile(Resources):
    scheduler: Literal["slurm", "local"] = "slurm"
    cpu_partition: Plain | None = None
    account: Plain | None = None
    qos: Plain | None = None
    constraint: Plain | None = None
    setup: list[str] = Field(default=[])
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Literal[True] | Plain] = Field(default={})
    srun: list[str] = Field(default=[])
    mpi: Plain = "pmi2"
    signal_delay: PositiveInt | None = None
    max_restarts: NonNegativeInt = 3


def load_profile(name: str | None) -> Profile:
    if name is None and shutil.which("sbatch"):
        raise InputError(
            "this machine has Slurm, so it may be a login node. Pass --cluster slurm or a profile; --cluster local "
            "runs the work right here."
        )
    path = recipes.find(name or "local", ["clusters"])
    return Profile.parse(recipes.read_yaml(path), str(path))
