"""--nproc: runs a saved job as several ranks on this machine."""

import sys
import tempfile
import time
from pathlib import Path

from datastore import InputError
from jobs.launch import environment, stopping
from jobs.launch.child import Child, import_path, importing_from, signal_all
from jobs.launch.outcome import Outcome, first_failure

#: How long a rank that lost its peer waits for that peer's own error.
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.02


def run_ranks(saved_job: str, count: int) -> list[Outcome]:
    """Runs a job, given as JSON, on `count` ranks. Gives their outcomes, or raises what ended them early."""
    if environment.launcher().size > 1:
        raise InputError("--nproc starts its own ranks; leave it out under torchrun, deepspeed, mpiexec or srun")
    children: list[Child] = []
    with (
        tempfile.TemporaryDirectory(prefix="eddyline-") as scratch,
        stopping.forwarding(lambda number: signal_all(children, number)) as received,
    ):
        file = Path(scratch, "job.json")
        file.write_text(saved_job, "utf-8")
        shared = importing_from(import_path()) | {
            # Ranks meet through a file, so that no port can collide, and gloo keeps to the loopback.
            environment.ENDPOINT: f"file://{scratch}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "OMP_NUM_THREADS": str(max(1, environment.threads() // count)),
        }
        try:
            for rank in range(count):
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                children.append(Child(f"rank {rank}", ["run", str(file)], Path(scratch, f"{rank}.json"), variables))
            if received:  # it came while the ranks were being started
                signal_all(children, received[0])
            outcomes = _watch(children)
        finally:
            for child in children:
                child.process.kill()
                child.wait()
    for outcome in outcomes:
        if outcome.state != "done":
            raise outcome.as_error()
    return outcomes


def _watch(children: list[Child]) -> list[Outcome]:
    """Every rank's outcome, or just the first real failure."""
    ended: dict[Child, Outcome] = {}
    failure = None
    while len(ended) < len(children):
        time.sleep(_POLL_SECONDS)
        ended |= {child: outcome for child in children if child not in ended and (outcome := child.poll())}
        failure = first_failure(ended.values())
        if failure and (not failure.secondary or time.time() > failure.time + _GRACE_SECONDS):
            break
    return [failure] if failure else [ended[child] for child in children]
