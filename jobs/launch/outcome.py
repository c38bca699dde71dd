"""How a process ended: printed for people, and written down for the launcher that started it."""

import os
import re
import signal
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from datastore.common.atomic_io import read_json, write_text
from datastore.common.errors import Failure, InputError, Stopped

#: Names the file that a launcher wants the outcome in.
VARIABLE = "EDDYLINE_OUTCOME"
BAD_INPUT = 2
_BAD_PATH = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError | FileExistsError
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
#: How gloo, NCCL and torch's store say that the fault lies with another rank.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|Timed out waiting|Broken pipe"
    r"|remote process exited|ncclRemoteError|collective operation timeout",
    re.IGNORECASE,
)


class Outcome(BaseModel):
    """The end of one process."""

    model_config = ConfigDict(defer_build=True)

    state: Literal["done", "stopped", "failed"]
    #: The exit status: 0 done, 2 bad input or usage, 1 otherwise.
    status: int = 0
    #: The job's result, as the job's own result type writes it.
    result: dict[str, Any] = {}
    error: str = ""
    traceback: str = ""
    #: When it ended, in seconds since the epoch.
    time: float = Field(default_factory=time.time)
    #: Whether the failure only follows from another process's.
    secondary: bool = False
    #: For a stop: the finished steps, shards or items, and whether Slurm will start the task again.
    progress: int = 0
    requeued: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """The outcome in a file."""
        return cls.model_validate(read_json(path))

    def write(self, path: Path) -> None:
        """Writes the file whole."""
        write_text(path, self.model_dump_json())

    def as_error(self) -> Exception:
        """The exception that stands for this outcome in the process that waited for it."""
        if self.state == "stopped":
            return Stopped(self.error, self.progress)
        return (
            InputError(self.error)
            if self.status == BAD_INPUT
            else Failure("\n".join(filter(None, (self.error, self.traceback.rstrip()))))
        )


def failed(error: str, status: int = 1, secondary: bool = False) -> Outcome:
    """A failure that needs no traceback."""
    return Outcome(state="failed", status=status, error=error, secondary=secondary)


def from_error(error: Exception) -> Outcome:
    """What an exception means to the user. Only what looks like a bug keeps its traceback."""
    message = " ".join(str(error).split())
    if isinstance(error, Stopped):
        return Outcome(state="stopped", status=1, error=str(error), progress=error.progress)
    if isinstance(error, InputError):
        return failed(str(error), BAD_INPUT)
    if isinstance(error, OSError) and error.filename:
        return failed(f"{error.filename}: {error.strerror}", BAD_INPUT if isinstance(error, _BAD_PATH) else 1)
    if isinstance(error, Failure | OSError):
        return failed(str(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(message)):
        return failed(f"out of memory: {message}")
    if isinstance(error, RuntimeError) and _LOST_PEER.search(message):
        return failed(f"lost contact with another rank, which died or hung: {message}", secondary=True)
    stack = "".join(traceback.format_exception(error))
    return Outcome(state="failed", status=1, error=f"{type(error).__name__}: {message}", traceback=stack)


def from_exit(who: str, status: int) -> Outcome:
    """For a process that left no outcome of its own."""
    if status >= 0:
        return failed(f"{who} exited with status {status}")
    hint = " (out of memory?)" if -status == signal.SIGKILL else ""
    return failed(f"{who} was killed by {signal.Signals(-status).name}{hint}")


def first_failure(outcomes: Iterable[Outcome | None]) -> Outcome | None:
    """The cause, rather than the errors of the ranks that it brought down."""
    failures = [outcome for outcome in outcomes if outcome and outcome.state == "failed"]
    return min(failures, key=lambda outcome: (outcome.secondary, outcome.time), default=None)


def record(outcome: Outcome) -> bool:
    """Whether a launcher asked for the outcome, and it was written."""
    with suppress(OSError, KeyError):
        outcome.write(Path(os.environ[VARIABLE]))
        return True
    return False
