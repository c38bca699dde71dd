"""A submission as it is frozen in a job folder's plan.json: stages of tasks, each task one saved job."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from datastore import InputError
from datastore.common.atomic_io import read_json
from jobs.cluster.profile import Profile

FORMAT_VERSION = 2


class Task(BaseModel):
    """One job of a stage."""

    name: str
    stage: str
    #: The job as `jobs.specs` saves it. Plans of format 1 have only the command line.
    job: dict[str, Any] | None = None
    #: The same job as a command line, for people to read.
    arguments: list[str]
    #: The sweep's values.
    labels: dict[str, str]
    #: The run folder, if it trains.
    run: str | None


class Stage(BaseModel):
    """Tasks that run the same command with the same resources, once the stages in `after` are done."""

    name: str
    after: list[str]
    command: str
    #: Whether the command would use a GPU.
    gpu: bool
    resources: Profile
    tasks: list[Task]


class Code(BaseModel):
    """The Eddyline that made a plan."""

    version: str
    commit: str | None
    path: str


class Plan(BaseModel):
    """Everything that a submission will run. A stage comes after all that it waits for."""

    eddyline_format: int = FORMAT_VERSION
    id: str
    #: What was submitted, in the user's words.
    request: list[str]
    #: The folder where it was submitted, and the import path of the process that did it.
    cwd: Path
    import_path: list[str] = []
    code: Code
    profile: Profile
    stages: list[Stage]

    @classmethod
    def read(cls, path: Path) -> Self:
        """The plan in a file of this or any earlier format."""
        document = read_json(path)
        try:
            if document["eddyline_format"] > FORMAT_VERSION:
                raise InputError(f"{path} has job format {document['eddyline_format']}, which needs a newer Eddyline.")
            return cls.model_validate(_from_format_1(document) if document["eddyline_format"] == 1 else document)
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{path} is damaged, or is not the plan of an Eddyline job") from error


def task_names(stage: str, count: int) -> list[str]:
    """The only task has the stage's name; several are numbered from 0."""
    return [stage] if count == 1 else [f"{stage}.{index}" for index in range(count)]


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    for stage in document["stages"]:
        stage["resources"] = document["profile"] | stage["resources"]
        for task, name in zip(stage["tasks"], task_names(stage["name"], len(stage["tasks"])), strict=True):
            task |= {"name": name, "stage": stage["name"]}
    return document
