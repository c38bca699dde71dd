"""--nproc: runs the current command as several ranks on this machine."""

import sys
import tempfile
import time
from pathlib import Path

from datastore import InputError
from jobs import launch, outcome, output
from jobs.child import Child, forward_signals

#: How long a rank that lost its peer waits for that peer's own error.
_GRACE_SECONDS = 10


def fan_out(count: int) -> bool:
    """Runs `count` ranks to their end and returns True; or False if this process should do the work itself."""
    if count == 1 or launch.spawned():
        return False
    if launch.rank_and_size()[1] > 1:
        raise InputError("--nproc starts its own ranks; leave it out under torchrun, deepspeed, mpiexec or srun")
    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="eddyline-") as scratch:
        # Ranks meet through a file, so that no port can collide, and gloo keeps to the loopback.
        shared = {
            launch.ENDPOINT: f"file://{scratch}/meeting",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        shared["OMP_NUM_THREADS"] = str(max(1, launch.threads() // count))
        received = forward_signals(lambda: children)
        try:
            for rank in range(count):
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                children.append(Child(f"rank {rank}", sys.argv[1:], Path(scratch, f"{rank}.json"), variables))
            for number in received[:1]:
                children[0].process.send_signal(number)
            endings = _watch(children)
        finally:
            for child in children:
                child.process.kill()
                child.process.wait()
    for ending in endings:
        if ending["state"] != "done":
            raise outcome.Ended(ending)
    output.emitted.update(max((ending["result"] for ending in endings), key=len))
    return True


def _watch(children: list[Child]) -> list[outcome.Outcome]:
    """Every rank's outcome, or just the first real failure."""
    ended: dict[Child, outcome.Outcome] = {}
    while len(ended) < len(children):
        time.sleep(0.02)
        ended |= {child: found for child in children if child not in ended and (found := child.outcome())}
        failure = outcome.first_failure(list(ended.values()))
        if failure and (not failure.get("secondary") or time.time() > failure["time"] + _GRACE_SECONDS):
            break
    failure = outcome.first_failure(list(ended.values()))
    return [failure] if failure else [ended[child] for child in children]
