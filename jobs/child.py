"""Starts this program again as a child process, which reports its outcome and never outlives its parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from datastore.common.atomic_io import read_json
from hpc.engine.stop import SIGNALS
from jobs import outcome

#: -P keeps the working folder off the import path, where a user's own jobs.py would shadow ours.
PYTHON = [sys.executable, "-P"]
_TETHERED = "EDDYLINE_TETHERED"


class Child:
    def __init__(
        self, name: str, arguments: Sequence[str], report: Path, variables: dict[str, str], **options: Any
    ) -> None:
        self.name, self._report = name, report
        report.unlink(missing_ok=True)
        environment = os.environ | variables | {outcome.VARIABLE: str(report), _TETHERED: "1"}
        # The child inherits this mask, so a signal that comes before it has a handler waits instead of killing it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            command = [*PYTHON, "-m", "jobs", *arguments]
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def outcome(self) -> outcome.Outcome | None:
        """None while it runs."""
        if (status := self.process.poll()) is None:
            return None
        if self.process.stdin:
            self.process.stdin.close()
        return read_json(self._report) if self._report.exists() else outcome.from_exit(self.name, status)


def forward_signals(children: Callable[[], Sequence[Child]]) -> list[int]:
    """Passes stop signals on to the children. The list that it returns fills with the signals received."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        received.append(number)
        for child in children():
            child.process.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return received


def tether() -> None:
    """In a child: exits as soon as the parent is gone, even by SIGKILL, which closes the pipe between them."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TETHERED, None):
        threading.Thread(target=watch, daemon=True).start()
