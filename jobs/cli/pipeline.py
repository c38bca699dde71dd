"""What `submit` reads: one command or a pipeline's YAML, with sweeps and `{name}` placeholders, made into jobs."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import Field, PositiveInt

from datastore import InputError
from datastore.common.settings import Settings
from jobs import recipes
from jobs.cli.parsing import parse
from jobs.planning import MAX_TASKS, Point, StageRequest, in_stage
from jobs.specs import JOBS
from jobs.specs.base import Job

_PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.]*)\}")
#: A sweep names these files `a,key=value.png`; any other output is a folder that gets `key=value` inside it.
_FILE_SUFFIXES = (".png", ".nc")

Variables = Mapping[str, str | list[str] | None]


class Stage(Settings):
    """A stage in a pipeline's file."""

    command: str | list[str]
    #: None means the stage above.
    after: list[str] | None = None
    resources: dict[str, Any] = Field(default={})
    array: PositiveInt | str | None = None
    #: Each key's values, as a list or as text with commas.
    sweep: dict[str, list[Any] | str] = Field(default={})

    def words(self) -> list[str]:
        """The command, split as a shell would split it."""
        try:
            return shlex.split(self.command) if isinstance(self.command, str) else self.command
        except ValueError as error:
            raise InputError(f"cannot split the command {self.command!r}: {error}") from error


class Pipeline(Settings):
    """A pipeline's file."""

    description: str = ""
    #: null must be given at submission; a list stands for several words.
    vars: dict[str, str | list[str] | None] = Field(default={})
    stages: dict[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]{0,40}$")], Stage] = Field(min_length=1)

    def variables(self, given: Sequence[str]) -> Variables:
        """The variables' values, after the assignments `name=value`."""
        values = dict(self.vars)
        for assignment in given:
            name, equals, value = assignment.partition("=")
            if not equals or name not in values:
                raise InputError(f"{assignment!r}: this pipeline's variables are {', '.join(values) or 'none'}")
            values[name] = Stage(command=value).words() if isinstance(self.vars[name], list) else value
        if absent := [name for name, value in values.items() if value is None]:
            raise InputError(f"this pipeline needs {' '.join(f'{name}=...' for name in absent)}")
        return values


def substitute(words: Sequence[str], values: Variables) -> list[str]:
    """Fills placeholders in one pass, after the words were split, so that a value is never read as syntax."""
    filled = []
    for word in words:
        whole = _PLACEHOLDER.fullmatch(word)
        if whole and isinstance(several := values.get(whole[1]), list):
            filled += several
        else:
            filled.append(_PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), word))
    return filled


def _placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def _parse_sweeps(options: Sequence[str]) -> dict[str, list[Any] | str]:
    sweep: dict[str, list[Any] | str] = {}
    for option in options:
        key, _, values = option.partition("=")
        if not values or key in sweep:
            raise InputError(f"--sweep {option}: write key=a,b, and each key once")
        sweep[key] = values
    return sweep


def _combinations(sweep: Mapping[str, list[Any] | str], variables: Variables) -> list[dict[str, str]]:
    """Every combination of the sweep's values. A comma inside brackets belongs to its value."""
    axes, count = {}, 1
    for key, values in sweep.items():
        if isinstance(values, str):
            values = re.split(r",(?![^\[]*\])", ",".join(substitute([values], variables)))
        axes[key] = [str(value).strip() for value in values]
        if not all(axes[key]) or len(set(axes[key])) != len(axes[key]) or not axes[key]:
            raise InputError(f"the sweep over {key} has an empty or repeated value")
        count *= len(axes[key])
    if count > MAX_TASKS:
        raise InputError(f"the sweep has {count:,} points; the limit is {MAX_TASKS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def is_command(work: Sequence[str]) -> bool:
    """Whether these words are one command, rather than a pipeline and its variables."""
    return work[0] in ("eddyline", "replay", *(name.split()[0] for name in JOBS))


def read_command(work: Sequence[str], sweeps: Sequence[str], array: int | None) -> StageRequest:
    """One command as a stage that bears its name."""
    words = list(work[1:] if work[0] == "eddyline" else work)
    name = "".join(words[1:2] if words[:1] == ["data"] else words[:1])
    return _request(name, Stage(command=words, array=array, sweep=_parse_sweeps(sweeps)), {})


def read_pipeline(name: str, assignments: Sequence[str], folder: Path) -> list[StageRequest]:
    """The stages of a shipped pipeline or a file, whose `{dir}` is `folder`."""
    path = recipes.find(name, ["pipelines"])
    pipeline = Pipeline.parse(recipes.read_yaml(path), str(path))
    variables = {**pipeline.variables(assignments), "dir": str(folder)}
    stages = []
    for stage_name, stage in pipeline.stages.items():
        with in_stage(stage_name):
            if unknown := _placeholders(stage.words()) - set(variables) - set(stage.sweep):
                raise InputError(f"{{{min(unknown)}}} is neither a variable nor a key of the sweep")
            stages.append(_request(stage_name, stage, variables))
    return stages


def _request(name: str, stage: Stage, variables: Variables) -> StageRequest:
    def filled(value: Any) -> Any:
        return " ".join(substitute([value], variables)) if isinstance(value, str) else value

    if not (words := stage.words()):
        raise InputError("the command is empty")
    if not (array := str(filled(stage.array or 1))).isdecimal():
        raise InputError(f"array {array}: a stage has from 1 to {MAX_TASKS:,} tasks")
    points = [Point(_job_at(words, labels, variables), labels) for labels in _combinations(stage.sweep, variables)]
    resources = {key: filled(value) for key, value in stage.resources.items()}
    return StageRequest(name, points, stage.after, resources, int(array))


def _job_at(words: list[str], labels: dict[str, str], variables: Variables) -> Job[Any]:
    """The job for one point of a sweep, with an output of its own."""
    job, named = parse(substitute(words, {**variables, **labels})), _placeholders(words)
    settings = [key for key in labels if job.takes_setting(key)]
    if idle := [key for key in labels if key not in settings and key not in named]:
        raise InputError(
            f"the sweep's {idle[0]} is not a setting of `{job.command}`, and {{{idle[0]}}} is not in the command"
        )
    if settings:
        swept = recipes.parse_overrides([f"{key}={labels[key]}" for key in settings])
        job = job.changed(overrides=recipes.merge(dict(job)["overrides"], swept))
    unnamed = ",".join(f"{key}={quote(value, '')}" for key, value in labels.items() if key not in named)
    if unnamed and job.output_field:
        path = job.outputs()[0]
        own = path.with_stem(f"{path.stem},{unnamed}") if path.suffix in _FILE_SUFFIXES else path / unnamed
        job = job.changed(**{job.output_field: own})
    return job
