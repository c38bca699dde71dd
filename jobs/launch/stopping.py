"""What makes work save and stop: signals, deadlines, and the death of its launcher."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from datastore import InputError
from hpc.engine.stop import SIGNALS, Stop
from jobs.launch.limits import count

#: torchrun and the deepspeed launcher each set one of these for their ranks.
LAUNCHER_MARKS = {"TORCHELASTIC_RUN_ID", "CROSS_RANK"}


def minutes(text: str) -> float:
    """A time in Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?:\.\d+)?)(?::(\d+))?(?::(\d+))?", text)
    if not match:
        raise InputError(f"{text!r} is not a time. Write minutes, H:MM:SS or D-H:MM:SS.")
    days, first, second, third = (float(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return (days * 24 + first) * 60 + second + third / 60
    return first + second / 60


class _LauncherStop(Stop):
    """Also stops once torchrun is gone. A signal that it does not pass on, such as USR1, kills it and not its ranks."""

    def __init__(self, deadline: float | None) -> None:
        super().__init__(deadline)
        # A shell script may stand between the launcher and this process.
        self._launched = psutil.Process()
        with suppress(psutil.AccessDenied):  # another user's process is not ours to follow
            for parent in self._launched.parents():
                if LAUNCHER_MARKS.isdisjoint(parent.environ()):
                    break
                self._launched = parent
        self._launcher = self._launched.ppid()

    def reason(self, needed: float = 0) -> str | None:
        orphaned = not self._launched.is_running() or self._launched.ppid() != self._launcher
        return super().reason(needed) or ("the end of its launcher" if orphaned else None)


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _in_main_thread() -> bool:
    """Python lets no other thread handle signals."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def armed(time_limit: str | None = None) -> Iterator[Stop]:
    """Turns the stop signals into a flag, with the earlier of the user's deadline and Slurm's (given from 23.02)."""
    deadlines = [count("SLURM_JOB_END_TIME"), time.time() + 60 * minutes(time_limit) if time_limit else None]
    deadline = min(filter(None, deadlines), default=None)
    stop = Stop(deadline) if LAUNCHER_MARKS.isdisjoint(os.environ) else _LauncherStop(deadline)
    if not _in_main_thread():
        yield stop
        return
    with _keeping_handlers():
        yield stop.arm()


@contextmanager
def forwarding(send: Callable[[int], None]) -> Iterator[list[int]]:
    """Passes each stop signal to `send`. The list that it yields fills with the signals received."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        received.append(number)
        send(number)

    if not _in_main_thread():
        yield received
        return
    with _keeping_handlers():
        for number in SIGNALS:
            signal.signal(number, handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        yield received


def allow_termination() -> None:
    """For work that has no place to save: lets a child be ended, while a warning of the time limit stays held back."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, set(SIGNALS) - {signal.SIGUSR1, signal.SIGUSR2})


def die_on_signals() -> None:
    """Lets the stop signals end this process again."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
