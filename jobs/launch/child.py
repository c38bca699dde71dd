"""Starts this program again as a child process, which reports its outcome and never outlives its parent."""

import os
import signal
import site
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpc.engine.stop import SIGNALS
from jobs.launch import outcome
from jobs.launch.outcome import Outcome

#: -P keeps the working folder off the import path, where a user's own jobs.py would shadow ours.
PYTHON = [sys.executable, "-P"]
#: The folder that holds Eddyline's packages.
ROOT = Path(__file__).resolve().parents[2]
_TETHERED = "EDDYLINE_TETHERED"


def import_path() -> list[str]:
    """The folders that a new interpreter needs, besides its own, to import what this one can.

    They are a script's folder, PYTHONPATH, and a checkout of Eddyline that is not installed.
    """
    own = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib", "purelib", "scripts")]
    own += [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]
    folders = [Path(entry).resolve() for entry in sys.path]
    if ROOT not in folders:
        folders.insert(0, ROOT)
    extra = [folder for folder in folders if folder.is_dir() and not any(map(folder.is_relative_to, own))]
    return list(dict.fromkeys(map(str, extra)))


def python_path(folders: Sequence[str]) -> dict[str, str]:
    """The variable that gives a child these import folders."""
    return {"PYTHONPATH": os.pathsep.join(folders)}


class Child:
    """`eddyline ARGUMENTS` with extra environment `variables`. It leaves its outcome in the file `report`.

    `options` go to subprocess.Popen.
    """

    def __init__(
        self, name: str, arguments: Sequence[str], report: Path, variables: Mapping[str, str], **options: Any
    ) -> None:
        self.name, self._report = name, report
        report.unlink(missing_ok=True)
        environment = {**os.environ, **variables, outcome.VARIABLE: str(report), _TETHERED: "1"}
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


def tether() -> None:
    """In a child: exits as soon as the parent is gone, even by SIGKILL, which closes the pipe between them."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TETHERED, None):
        threading.Thread(target=watch, daemon=True).start()
