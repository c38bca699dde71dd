"""Starts this program again as a child process, which reports its outcome and never outlives its parent."""

import json
import os
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpc.engine.stop import SIGNALS
from jobs.launch import outcome
from jobs.launch.outcome import Outcome
from jobs.launch.stopping import LAUNCHER_MARKS

#: -P keeps the working folder off the import path, where a user's own jobs.py would shadow ours.
PYTHON = [sys.executable, "-P"]
#: The folder that holds Eddyline's packages.
ROOT = Path(__file__).resolve().parents[2]
_TETHERED = "EDDYLINE_TETHERED"
_IMPORT_PATH = "EDDYLINE_IMPORT_PATH"


def import_path() -> list[str]:
    """This process's import path, as it would read from any folder."""
    return [os.path.abspath(entry) for entry in sys.path]


def checkout() -> str | None:
    """The folder that a new interpreter must be told of to find Eddyline, unless that is installed."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return None if ROOT in (Path(folder).resolve() for folder in installed) else str(ROOT)


def finding_eddyline() -> dict[str, str]:
    """The variables with which a new interpreter imports this very Eddyline."""
    folders = [folder for folder in (checkout(), os.environ.get("PYTHONPATH")) if folder]
    return {"PYTHONPATH": os.pathsep.join(folders)} if folders else {}


def importing_from(folders: Sequence[str]) -> dict[str, str]:
    """The variables that give a child this import path, and so the user's modules that its parent has."""
    return {_IMPORT_PATH: json.dumps(list(folders))}


class Child:
    """`eddyline ARGUMENTS` with extra environment `variables`. It leaves its outcome in the file `report`.

    `options` go to subprocess.Popen.
    """

    def __init__(
        self, name: str, arguments: Sequence[str], report: Path, variables: Mapping[str, str], **options: Any
    ) -> None:
        self.name, self._report = name, report
        report.unlink(missing_ok=True)
        inherited = {name: value for name, value in os.environ.items() if name not in LAUNCHER_MARKS}
        environment = {**inherited, **finding_eddyline(), **variables, outcome.VARIABLE: str(report), _TETHERED: "1"}
        # The child inherits this mask, so a signal that comes before it has a handler waits instead of killing it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            command = [*PYTHON, "-m", "jobs", *arguments]
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, process_group=0, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> Outcome | None:
        """Its outcome, or None while it runs."""
        return None if self.process.poll() is None else self.wait()

    def wait(self) -> Outcome:
        """Its outcome, once it has ended."""
        status = self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        return Outcome.read(self._report) if self._report.exists() else outcome.from_exit(self.name, status)


def signal_all(children: Sequence[Child], number: int) -> None:
    """Sends a signal to those that still run."""
    for child in children:
        child.process.send_signal(number)


def join_parent() -> None:
    """In a child: takes the parent's import path, and exits as soon as the parent is gone.

    Even SIGKILL closes the pipe between them. Folders that only the child has, from a profile's setup, stay first.
    """
    inherited = json.loads(os.environ.pop(_IMPORT_PATH, "[]"))
    sys.path[:] = [folder for folder in sys.path if folder not in inherited] + inherited

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TETHERED, None):
        threading.Thread(target=watch, daemon=True).start()
