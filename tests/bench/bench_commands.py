"""The commands that should answer at once."""

import json
import os
import shutil

from datastore.common.atomic_io import write_json
from jobs.cluster.folder import JobFolder
from tests.bench.measure import benchmark, command, interleaved, row
from tests.support import cli


@benchmark
def commands(scratch):
    """A sweep of 1,000 evaluations. One really runs; the others' records are copies of its own.

    Under `python -m tests.cluster.boot`, the tasks are also queued, on hold, with the real Slurm.
    """
    store, run, job = scratch / "s", scratch / "run", JobFolder(scratch / "job")
    cli("data", "simulate", "fit", store, "n=32", "frames=140", "spinup=0")
    cli("train", "refiner/smoke", "--store", store, "--out", run, "train.steps=2")
    result = json.loads(cli("evaluate", run, "--json").stdout)
    on_slurm = "EDDYLINE_TEST_CLUSTER" in os.environ
    (scratch / "site.yaml").write_text("sbatch: {hold: true}" if on_slurm else "scheduler: local")
    sweep = "evaluate.seed=" + ",".join(map(str, range(1000)))
    taken = command(
        "submit", "--cluster", scratch / "site.yaml", "--dir", job.path, "--sweep", sweep, "--", "evaluate", run
    )[0]
    row(f"submit 1,000 tasks ({'Slurm' if on_slurm else 'local'})", taken, "s")
    if not on_slurm:
        cli("cancel", job.path)
        cli("status", job.path, "--wait", status=None)
    for index, task in enumerate(job.tasks.values()):
        path = shutil.copy(result["path"], scratch / f"{index}.json")
        write_json(job.record(task, 0), {"state": "done", "result": result | {"path": str(path)}})
    timed = [
        (["--help"], 1),
        (["data", "info", store], 1),
        (["status", job.path], 2),
        (["collect", job.path], 2),
        (["collect", run], 1),
    ]
    for arguments, most in timed:
        what = " ".join(word for word in arguments if isinstance(word, str)) + " of 1,000 tasks" * (
            job.path in arguments
        )
        row(what, interleaved(lambda: command(*arguments))[0], "s", most=most)  # noqa: B023
    if on_slurm:
        cli(f"--name=evaluate-{job.plan.id}", program=["scancel"])
