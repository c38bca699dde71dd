"""Pipelines as YAML, sweeps, and the `{name}` placeholders of both."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from datastore import InputError
from datastore.common.settings import Settings

MAX_TASKS = 100_000
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.]*)\}")


class Stage(Settings):
    command: str | list[str]
    #: None means the stage above.
    after: list[str] | None = None
    resources: dict[str, Any] = Field(default={})
    array: PositiveInt | str | None = None
    #: Each key's values, as a list or as text with commas.
    sweep: dict[str, list[Any] | str] = Field(default={})

    def words(self) -> list[str]:
        try:
            return shlex.split(self.command) if isinstance(self.command, str) else self.command
        except ValueError as error:
            raise InputError(f"cannot split the command {self.command!r}: {error}") from error


class Pipeline(Settings):
    description: str = ""
    #: null must be given at submission; a list stands for several words.
    vars: dict[str, str | list[str] | None] = Field(default={})
    stages: dict[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]{0,40}$")], Stage] = Field(min_length=1)

    def variables(self, given: Sequence[str]) -> dict[str, Any]:
        values = dict(self.vars)
        for assignment in given:
            name, equals, value = assignment.partition("=")
            if not equals or name not in values:
                raise InputError(f"{assignment!r}: this pipeline's variables are {', '.join(values) or 'none'}")
            values[name] = Stage(command=value).words() if isinstance(self.vars[name], list) else value
        if absent := [name for name, value in values.items() if value is None]:
            raise InputError(f"this pipeline needs {' '.join(f'{name}=...' for name in absent)}")
        return values


def substitute(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Fills placeholders in one pass, after the words were split, so that a value is never read as syntax."""
    filled = []
    for word in words:
        whole = _PLACEHOLDER.fullmatch(word)
        if whole and isinstance(values.get(whole[1]), list):
            filled += values[whole[1]]
        else:
            filled.append(_PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), word))
    return filled


def placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def parse_sweeps(options: Sequence[str]) -> dict[str, list[Any] | str]:
    sweep: dict[str, list[Any] | str] = {}
    for option in options:
        key, _, values = option.partition("=")
        if not values or key in sweep:
            raise InputError(f"--sweep {option}: write key=a,b, and each key once")
        sweep[key] = values
    return sweep


def points(sweep: Mapping[str, list[Any] | str], variables: Mapping[str, Any]) -> list[dict[str, str]]:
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
