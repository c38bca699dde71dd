"""What all jobs share: how one is checked, run, saved and written as a command line."""

import json
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from datastore import InputError
from datastore.common import ownership
from datastore.common.errors import Stopped
from datastore.common.settings import Settings, flatten
from hpc.engine.stop import Stop
from jobs import output, recipes
from jobs.launch import environment, host, spawn, stopping

if TYPE_CHECKING:
    from hpc.engine.config import Recipe

#: Text that YAML would read as something else is written in quotes.
_BARE_TEXT = re.compile(r"(?!(?:true|false|yes|no|on|off|null)$)[a-z_/][\w./-]*(?::\w+)?", re.IGNORECASE | re.ASCII)


def _path_of(value: Any) -> Any:
    """A store or a run stands for its path."""
    value = getattr(value, "path", value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if callable(value) and getattr(value, "__qualname__", "<").isidentifier():
        return f"{value.__module__}:{value.__qualname__}"
    raise ValueError(f"{value!r} cannot be saved. Give plain values, or a class or function at the top of a module.")


def plain(value: Any) -> Any:
    """Settings as JSON holds them. A class or a function becomes its `module:name`."""
    return json.loads(json.dumps(value, default=_as_json))


def _nested(overrides: Any) -> Any:
    if not isinstance(overrides, Mapping):
        return recipes.parse_overrides([overrides] if isinstance(overrides, str) else overrides or [])
    nested: dict[str, Any] = {}
    for key, value in plain(dict(overrides)).items():
        for section in reversed(key.split(".")):
            value = {section: value}
        nested = recipes.merge(nested, value)
    return nested


def _checked_time(text: str) -> str:
    stopping.minutes(text)
    return text


Place = Annotated[Path, BeforeValidator(_path_of)]
#: RUN, RUN:best, RUN:last, RUN:step-N or a weights file.
RunReference = Annotated[str, BeforeValidator(_path_of)]
#: Nested settings. They may be given as {"train.steps": 200} or as ["train.steps=200"].
Overrides = Annotated[dict[str, Any], BeforeValidator(_nested)]


class Result(BaseModel):
    """What a job gives. `--json` prints its fields."""

    model_config = ConfigDict(defer_build=True)

    def text(self) -> str:
        """For people. Notes are printed apart from it."""
        return output.fields(self.model_dump(mode="json", exclude={"notes"}))

    def failure(self) -> str | None:
        """Why the command exits with status 1 after printing this, if it does."""
        return None


ResultT = TypeVar("ResultT", bound=Result)


@dataclass(frozen=True)
class Upstream:
    """What earlier stages will have made by the time a job runs."""

    #: Each resolved path, with its recipe if it is a run.
    made: "dict[Path, Recipe | None]" = field(default_factory=dict)

    def makes(self, *paths: Path) -> bool:
        """Whether any of these paths is still to come, or lies in a folder that is."""
        if not self.made:
            return False
        return any(place in self.made for path in map(Path.resolve, paths) for place in (path, *path.parents))


class Job(Settings, Generic[ResultT]):
    """One command's work, as a value that can be checked, run, saved and submitted.

    Its fields are the command's arguments and options. Relative paths start from the current folder.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    #: The command's name, and the fields that it takes as arguments rather than as options.
    command: ClassVar[str]
    positional: ClassVar[tuple[str, ...]]
    #: The field that names what it makes. Each point of a sweep gets its own.
    output_field: ClassVar[str | None] = None
    uses_gpu: ClassVar[bool] = False
    uses_ranks: ClassVar[bool] = False
    #: Whether a signal makes it save its place and raise Stopped.
    resumable: ClassVar[bool] = False

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(f"{self.command}: " + "; ".join(map(self._explain, error.errors()))) from None

    def changed(self, **values: Any) -> Self:
        """A copy with other values, which are checked."""
        return type(self)(**(dict(self) | values))

    def inputs(self) -> list[Path]:
        """The files and folders that it reads."""
        return []

    def outputs(self) -> list[Path]:
        """The files and folders that it makes or replaces."""
        return [getattr(self, self.output_field)] if self.output_field else []

    def updates(self) -> list[Path]:
        """The folders that it changes in place, which may be inputs too."""
        return []

    def owned(self) -> ownership.Ours | None:
        """The files that it may replace in its output folder, if others may stay there."""
        return None

    def takes_setting(self, key: str) -> bool:
        """Whether `key=value` would be one of its overrides."""
        return False

    def check(self, ranks: int = 1, upstream: Upstream | None = None) -> None:
        """Raises InputError for whatever can be seen to be wrong without running it. It writes nothing.

        `ranks` is the number of processes that will run it. What `upstream` makes need not exist yet.
        """
        upstream = upstream or Upstream()
        for path in self.inputs():
            if not (path.exists() or upstream.makes(path)):
                raise InputError(f"{path.resolve()} does not exist, and no earlier stage makes it")
        self._protect_inputs()
        self._check(ranks, upstream)

    def run(self) -> ResultT:
        """Does the work, and leaves this process's signal handlers, environment and torch settings as they were."""
        self._protect_inputs()
        with host.unchanged():
            return self._launch()

    def _protect_inputs(self) -> None:
        for path in self.outputs():
            ownership.protect_inputs(path, self.inputs(), self.owned())

    def _check(self, ranks: int, upstream: Upstream) -> None:
        """The checks that are this command's own."""

    def _launch(self, time_limit: str | None = None) -> ResultT:
        try:
            with stopping.armed(time_limit) if self.resumable else nullcontext(Stop()) as stop:
                return self._work(stop)
        except Stopped as stopped:
            raise Stopped(f"{stopped}. {self._advice(stopped)}", stopped.progress) from None

    @abstractmethod
    def _work(self, stop: Stop) -> ResultT:
        """This process's part of the work."""

    def _advice(self, stopped: Stopped) -> str:
        """How to carry on from where it stopped."""
        return "Run the same command again to continue."

    def speaks(self, result: ResultT) -> bool:
        """Whether this process is the one of its launcher's ranks that prints the result."""
        return environment.launcher().rank == 0

    def saved(self) -> dict[str, Any]:
        """The job as JSON values, from which `jobs.specs.load_job` makes it again in another process."""
        document = {"command": self.command, **self.model_dump(mode="json", exclude_defaults=True)}
        if named := re.search(r'"__main__:(\w+)"', json.dumps(document)):
            raise InputError(
                f"{named[1]} is defined in the running script or notebook, where no other process can find it. "
                "Move it into a module, such as my_nets.py, and import it from there."
            )
        return document

    @classmethod
    def from_saved(cls, document: Mapping[str, Any]) -> Self:
        """The job that `saved` gave these values for."""
        return cls(**{name: value for name, value in document.items() if name != "command"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file that `eddyline run` and `eddyline.load_job` read."""
        ownership.write_text(Path(path), json.dumps(self.saved(), indent=1), self.inputs())

    def words(self) -> list[str]:
        """The arguments of `eddyline` that give this job."""
        values = self._command_line_values()
        positional = [word for name in self.positional for word in _words(values.pop(name, []))]
        options = []
        for name, value in values.items():
            flag = "--" + name.replace("_", "-")
            options += [flag] if value is True else [f"{flag}={word}" for word in _words(value)]
        if any(word.startswith("-") for word in positional):
            return [*self.command.split(), *options, "--", *positional]
        return [*self.command.split(), *positional, *options]

    def _command_line_values(self) -> dict[str, Any]:
        values = self.model_dump(mode="json", exclude_defaults=True)
        if "overrides" in values:
            values["overrides"] = [f"{key}={_yaml(value)}" for key, value in flatten(values["overrides"]).items()]
        return values

    def __str__(self) -> str:
        return shlex.join(["eddyline", *self.words()])


def _words(value: Any) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    return [entry if isinstance(entry, str) else json.dumps(entry) for entry in entries]


def _yaml(value: Any) -> str:
    if isinstance(value, str) and _BARE_TEXT.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ": "))


class ParallelJob(Job[ResultT]):
    """A job for several ranks, which a launcher has started or which it starts itself."""

    uses_gpu = uses_ranks = resumable = True

    #: The number of ranks to start on this machine.
    nproc: PositiveInt = 1
    #: Save and stop before this much time has passed: minutes or H:MM:SS.
    time_limit: Annotated[str, AfterValidator(_checked_time)] | None = None

    def _launch(self, time_limit: str | None = None) -> ResultT:
        if self.nproc == 1 or environment.spawned():
            return super()._launch(self.time_limit)
        self._check_before_spawning()
        outcomes = spawn.run_ranks(json.dumps(self.saved()), self.nproc)
        return self._combine([outcome.result for outcome in outcomes])

    def _check_before_spawning(self) -> None:
        """Refuses bad input once and quickly, rather than in every rank."""

    @abstractmethod
    def _combine(self, results: list[dict[str, Any]]) -> ResultT:
        """The job's result, given the saved result of each rank."""


def require_one_process(command: str) -> None:
    """For work that every rank would do again, into the same files."""
    if (size := environment.launcher().size) > 1:
        raise InputError(f"`{command}` runs as one process, but {size} were started")
