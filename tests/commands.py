"""Commands in this process, without the cost of starting Python and importing torch.

It imports only names that every release has, so that a regression test can also be run against an earlier one.
"""

import io
import json
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import torch

from datastore import InputError
from jobs.cli import app

_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class Printed:
    stdout: str
    stderr: str


def run(*arguments):
    """Runs `eddyline ARGUMENTS`. Its errors are raised."""
    out, err = io.StringIO(), io.StringIO()
    handlers, threads = {number: signal.getsignal(number) for number in _SIGNALS}, torch.get_num_threads()
    try:
        with redirect_stdout(out), redirect_stderr(err), pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            app(list(map(str, arguments)), standalone_mode=False)
    finally:
        torch.set_num_threads(threads)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Printed(out.getvalue(), err.getvalue())


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def refusal(*arguments):
    """The message of a command that must refuse its input."""
    with pytest.raises(InputError) as caught:
        run(*arguments)
    return str(caught.value)
