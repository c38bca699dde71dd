"""Runs the job that a command has built, and prints its result."""

from typing import TYPE_CHECKING, Any, NamedTuple

from datastore.common.errors import Failure
from jobs.launch import environment, outcome, stopping
from jobs.output import emit

if TYPE_CHECKING:
    from jobs.specs.base import Job


class Call(NamedTuple):
    """What a command returns: its job, and whether the result is wanted as JSON."""

    job: "Job[Any]"
    as_json: bool


def carry_out(call: Call | None) -> None:
    """None comes from a command that has no job and has already answered, such as `status`."""
    if call is None:
        return
    if not call.job.resumable:
        stopping.allow_termination()
    result = call.job.run()
    saved = result.model_dump(mode="json")
    # The process that started ranks with --nproc speaks for them all.
    if not environment.spawned() and call.job.speaks(result):
        emit(saved, call.as_json, result.text())
        if failure := result.failure():
            raise Failure(failure)
    outcome.record(outcome.Outcome(state="done", result=saved))
