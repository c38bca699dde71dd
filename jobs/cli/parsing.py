"""From the words of a command to its job, without running it."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import typer

from datastore import InputError
from jobs.cli import data, inference, runs
from jobs.specs import JOBS

if TYPE_CHECKING:
    from jobs.specs.base import Job

#: The commands that each make a job.
app = typer.Typer()
app.add_typer(data.app, name="data")
app.add_typer(runs.app)
app.add_typer(inference.app)


@cache
def _commands() -> Any:
    return typer.main.get_command(app)


def parse(words: Sequence[str]) -> "Job[Any]":
    """The job of `eddyline WORDS`. The word `eddyline` may be among them."""
    rest = list(words[1:] if words[0] == "eddyline" else words)
    command, path = _commands(), list[str]()
    while hasattr(command, "commands") and rest and rest[0] in command.commands:
        path.append(rest.pop(0))
        command = command.commands[path[-1]]
    name = " ".join(path)
    if name not in (*JOBS, "replay"):
        called = " ".join([*path, *rest[:1]]) if hasattr(command, "commands") else name
        raise InputError(f"`{called}` cannot be submitted; these can: {', '.join(JOBS)}")
    try:
        with command.make_context(name, rest) as context:
            return command.invoke(context).job
    except typer.TyperException as error:
        raise InputError(f"{name}: {error.format_message()}") from None
