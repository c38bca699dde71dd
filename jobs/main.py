"""The entry point. Exit status: 0 done, 2 bad input or usage, 1 otherwise."""

import atexit
import gc
import os
import sys
import time

from jobs import child, launch, outcome, output
from jobs.cli import app

_LEADER_FIRST_SECONDS = 5


def main() -> None:
    child.tether()
    # Full collections, while torch is imported and again at exit, would take a third of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith("--local_rank"):  # the deepspeed launcher adds this
        del arguments[0]
    try:
        app(arguments, prog_name="eddyline")
    except SystemExit as ending:
        if ending.code == 0:
            outcome.record({"state": "done", "status": 0, "result": output.emitted})
            if mpi := sys.modules.get("mpi4py.MPI"):
                mpi.Finalize()
            _leave_group(0)
        raise
    except Exception as error:
        _fail(outcome.from_error(error))


def _fail(ending: outcome.Outcome) -> None:
    rank = launch.rank_and_size()[0]
    quiet = outcome.record(ending) and launch.spawned()  # the parent shows the first error of all its ranks
    if rank and not quiet and ending["state"] == "stopped":
        quiet = True
    elif rank and not quiet and ending["status"] == 2:
        # Bad input usually meets every rank. If rank 0 reports it, the launcher ends this process meanwhile.
        launch.die_on_signals()
        time.sleep(_LEADER_FIRST_SECONDS)
    if not quiet:
        label = "" if ending["state"] == "stopped" else "error: "
        who = f"rank {rank}: " if rank else ""
        print(ending.get("traceback", ""), "eddyline: ", label, who, ending["error"], sep="", file=sys.stderr)
    _leave_group(ending["status"])
    sys.exit(ending["status"])


def _leave_group(status: int) -> None:
    """Ends a member of a process group at once, without the interpreter's shutdown.

    A broken group may hang in its own clean-up. In a sound one, gloo's threads outlive the group, and one that frees
    its last tensor during that shutdown aborts the process.
    """
    if launch.rank_and_size()[1] > 1 or "deepspeed" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
