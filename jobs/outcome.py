"""How a command ended: printed for people, and written down for the launcher that started it."""

import os
import re
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from datastore.common.atomic_io import write_json
from datastore.common.errors import Failure, InputError, Stopped

#: Names the file that a launcher wants the outcome in.
VARIABLE = "EDDYLINE_OUTCOME"
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out waiting", re.IGNORECASE)

Outcome = dict[str, Any]


class Ended(Exception):
    """Ends this command with the outcome of one that it started."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def failed(error: str, status: int = 1, **more: Any) -> Outcome:
    return {"state": "failed", "status": status, "error": error, "time": time.time(), **more}


def from_error(error: BaseException) -> Outcome:
    if isinstance(error, Ended):
        return error.outcome
    if isinstance(error, Stopped):
        message = f"{error}. Run the same command again to continue."
        return {"state": "stopped", "status": 1, "error": message, "progress": error.progress}
    if isinstance(error, InputError):
        return failed(str(error), 2)
    if isinstance(error, OSError) and error.filename:
        usage = isinstance(
            error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError | FileExistsError
        )
        return failed(f"{error.filename}: {error.strerror}", 2 if usage else 1)
    if isinstance(error, Failure | OSError):
        return failed(str(error))
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        return failed(
            f"lost contact with another rank, which died or hung: {str(error).splitlines()[0]}", secondary=True
        )
    return failed(f"{type(error).__name__}: {error}", traceback="".join(traceback.format_exception(error)))


def from_exit(who: str, status: int) -> Outcome:
    """For a process that left no outcome of its own."""
    if status >= 0:
        return failed(f"{who} exited with status {status}")
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return failed(f"{who} was killed by {signal.Signals(-status).name}{hint}")


def first_failure(outcomes: list[Outcome]) -> Outcome | None:
    """The cause, rather than the errors of the ranks that it brought down."""
    failures = [outcome for outcome in outcomes if outcome["state"] == "failed"]
    return min(failures, key=lambda outcome: (outcome.get("secondary", False), outcome["time"]), default=None)


def record(outcome: Outcome) -> bool:
    """Whether a launcher asked for the outcome, and it was written."""
    with suppress(OSError, KeyError):
        write_json(Path(os.environ[VARIABLE]), outcome)
        return True
    return False
