"""The Python API: each function builds the job that the command of its name would, and runs it."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datastore import InputError, Store
from datastore.common.errors import Stopped
from datastore.convert.selection import Options
from hpc.engine.config import Recipe
from hpc.engine.run import Run
from jobs import planning
from jobs.cluster import control, states
from jobs.cluster.folder import JobFolder
from jobs.launch import environment, stopping
from jobs.specs.base import Job
from jobs.specs.data import ConvertArrayJob, ConvertJob
from jobs.specs.inference import EvaluateJob, Scores, Unfinished
from jobs.specs.reports import Collected, CollectJob
from jobs.specs.runs import TrainJob

PathLike = str | os.PathLike[str]
_OTHER_RANKS_POLL_SECONDS = 0.5


def convert(
    source: Any,
    store: PathLike,
    *,
    shard_mb: float | None = None,
    compress: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Store:
    """Converts a source into a store, and opens that.

    `source` is a path, a list of paths, an xarray object, an array or a tensor. `options` are those of
    `eddyline data convert`, with underscores for hyphens.

        store = eddyline.convert(frames, "flow.zarr", dims="t,y,x,c", names="u,v", dt=0.01)
    """
    writing = {"store": store, "shard_mb": shard_mb, "compress": compress, "overwrite": overwrite}
    chosen = Options.parse(options, "options")
    paths = list(source) if isinstance(source, list | tuple) else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        ConvertJob(sources=paths, options=chosen, **writing).run()
    else:
        ConvertArrayJob(values=source, options=chosen, **writing).run()
    return Store(store)


def train(
    recipe: PathLike | Mapping[str, Any] | Recipe,
    store: PathLike | Store,
    out: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    nproc: int = 1,
    init: PathLike | None = None,
    time_limit: str | None = None,
    allow_mismatch: bool = False,
    overwrite: bool = False,
) -> Run:
    """Trains a recipe into the run folder `out`, or continues the run there. Under torchrun, every rank calls this.

    A signal or the time limit saves the run and raises `eddyline.Stopped`.

        run = eddyline.train("refiner/default", store, "runs/a", overrides={"train.steps": 200}, nproc=2)
    """
    TrainJob(
        recipe=recipe,
        store=store,
        out=out,
        overrides=overrides,
        nproc=nproc,
        init=init,
        time_limit=time_limit,
        allow_mismatch=allow_mismatch,
        overwrite=overwrite,
    ).run()
    return Run(Path(out))


def evaluate(
    run: PathLike,
    *,
    split: str | None = None,
    store: PathLike | Store | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    nproc: int = 1,
    time_limit: str | None = None,
    allow_mismatch: bool = False,
) -> Scores:
    """Scores a run beside its baselines. Under torchrun the ranks share the work, and each gets the whole result.

    table = eddyline.evaluate(run, split="test").to_pandas()
    """
    job = EvaluateJob(
        weights=run,
        split=split,
        store=store,
        overrides=overrides,
        out=out,
        nproc=nproc,
        time_limit=time_limit,
        allow_mismatch=allow_mismatch,
    )
    result = job.run()
    with stopping.armed(job.time_limit) as stop:
        while isinstance(result, Unfinished):
            if reason := stop.reason():  # the other ranks have stopped too, and will never finish
                raise Stopped(f"stopped by {reason} while waiting for other ranks. Call it again to continue.", 0)
            time.sleep(_OTHER_RANKS_POLL_SECONDS)
            result = job.merge(result.path)
    return result


class Submission:
    """A job folder, from `submit` or from an earlier day: `Submission("eddyline-jobs/...")`."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = JobFolder(Path(folder))
        self.path = self._folder.path

    def __repr__(self) -> str:
        return f"Submission({str(self.path)!r})"

    def tasks(self) -> list[dict[str, Any]]:
        """The rows of `eddyline status`: each task's state, with its step and loss or its error."""
        return [states.describe(task) for task in states.snapshot(self._folder)]

    def status(self) -> states.State:
        """One word for all tasks: running, pending, failed, cancelled, missing, skipped or done."""
        return states.overall(states.snapshot(self._folder))

    def wait(self) -> "Submission":
        """Follows the tasks to their end, and raises the first failure. Interrupting this leaves them running."""
        control.raise_unless_done(self._folder, control.wait(self._folder))
        return self

    def collect(self) -> Collected:
        """The table of all evaluations so far. Its `missing` names whatever has not finished."""
        return CollectJob(folder=self.path).run()

    def cancel(self) -> list[str]:
        """Stops every task that is queued or running, and gives their names. Training saves first."""
        return control.cancel(self._folder)

    def retry(self) -> list[str]:
        """Queues again what failed or is missing, and gives those tasks' names."""
        return control.retry(self._folder)


def submit(
    work: Job[Any] | Sequence[Job[Any] | Sequence[Job[Any]]],
    *,
    cluster: PathLike | None = None,
    folder: PathLike | None = None,
    array: int = 1,
    **resources: Any,
) -> Submission:
    """Checks a job, and queues it on Slurm or on this machine. `resources` are the options of `eddyline submit`.

    A list is a pipeline: each entry waits for the one before. An entry that is itself a list of jobs of one kind runs
    them side by side.

        eddyline.submit([TrainJob(...), EvaluateJob(...)], cluster="slurm", nodes=2, gpus_per_node=4).wait()
    """
    if environment.launcher().size > 1:
        raise InputError("every rank would submit the same jobs. Call submit from a script that runs as one process.")
    entries = [
        [entry] if isinstance(entry, Job) else list(entry) for entry in ([work] if isinstance(work, Job) else work)
    ]
    if not entries or any(len(set(map(type, jobs))) != 1 or not isinstance(jobs[0], Job) for jobs in entries):
        raise InputError("submit takes a job, or a list whose entries are each a job or a list of jobs of one kind")
    if array != 1 and not isinstance(work, Job):
        raise InputError("array= is for one job")
    stages, seen = [], Counter[str]()
    for jobs in entries:
        name = jobs[0].command.split()[-1]
        seen[name] += 1
        points = [planning.Point(job, {}) for job in jobs]
        stages.append(planning.StageRequest(name if seen[name] == 1 else f"{name}-{seen[name]}", points, array=array))
    target = planning.new_folder(Path(folder) if folder else None, stages[0].name)
    request = [str(job) for jobs in entries for job in jobs]
    profile = os.fspath(cluster) if cluster else None
    planning.draft(target, stages[0] if isinstance(work, Job) else stages, profile, resources, request).write()
    control.retry(target)
    return Submission(target.path)
