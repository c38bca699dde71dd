"""The entry point. Exit status: 0 done, 2 bad input or usage, 1 otherwise."""

import atexit
import gc
import os
import sys
import time

from hpc.engine import allocator
from jobs.launch import child, environment, outcome, stopping

_LEADER_FIRST_SECONDS = 5


def main() -> None:
    """Runs the command in `sys.argv`. Unlike the Python API, it tunes the process, which is its own."""
    child.join_parent()
    allocator.tune()
    # Full collections, while torch is imported and again at exit, would take a third of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    from jobs.cli import app

    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith("--local_rank"):  # the deepspeed launcher adds this
        del arguments[0]
    try:
        app(arguments, prog_name="eddyline")
    except SystemExit as ending:
        if ending.code == 0:
            if mpi := sys.modules.get("mpi4py.MPI"):
                mpi.Finalize()
            _leave_group(0)
        raise
    except Exception as error:
        _fail(outcome.from_error(error))


def _fail(ending: outcome.Outcome) -> None:
    rank = environment.launcher().rank
    # The parent of spawned ranks shows the first error of them all, and rank 0 reports a stop.
    quiet = (outcome.record(ending) and environment.spawned()) or (rank > 0 and ending.state == "stopped")
    if not quiet:
        if rank and ending.status == outcome.BAD_INPUT:
            # Bad input usually meets every rank. If rank 0 reports it, the launcher ends this process meanwhile.
            stopping.die_on_signals()
            time.sleep(_LEADER_FIRST_SECONDS)
        label = "" if ending.state == "stopped" else "error: "
        who = f"rank {rank}: " if rank else ""
        print(f"{ending.traceback}eddyline: {label}{who}{ending.error}", file=sys.stderr)
    _leave_group(ending.status)
    sys.exit(ending.status)


def _leave_group(status: int) -> None:
    """Ends a member of a process group at once, without the interpreter's shutdown.

    A broken group may hang in its own clean-up. In a sound one, gloo's threads outlive the group, and one that frees
    its last tensor during that shutdown aborts the process.
    """
    if environment.launcher().size > 1 or "deepspeed" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
