"""The commands that queue, follow and gather jobs."""

import sys
from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from datastore import InputError
from datastore.common.errors import Failure
from jobs.cli.options import Json
from jobs.cluster import control, states
from jobs.cluster.folder import JobFolder
from jobs.output import emit, printable, table

app = Typer()

Folder = Annotated[Path, Argument(metavar="DIR")]
Wait = Annotated[bool, Option("--wait", help="Follow the jobs, and exit with their outcome.")]


@app.command()
def demo(
    method: Annotated[str, Argument(metavar="[METHOD]")] = "refiner",
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: eddyline-demo/METHOD]")] = None,
    as_json: Json = False,
) -> None:
    """Run one method from raw data to a report, on this machine. An interrupted demo continues."""
    from jobs.cluster import local, planning
    from jobs.recipes import find

    pipeline = find(method, ["demo"], beside=Path(__file__))
    folder = JobFolder(out or Path("eddyline-demo", method))
    if not folder.plan_file.exists():
        planning.plan(folder, [str(pipeline)], planning.Submission("local"), as_pipeline=True).write()
    elif folder.plan["request"] != [str(pipeline)]:
        raise InputError(f"{folder.path} holds another job. Choose a new --out.")
    folder.set_cancelled(False)
    local.drive(folder, foreground=True)
    tasks = states.snapshot(folder)
    control.raise_unless_done(folder, tasks)
    emit(tasks[-1].result, as_json, f"Report: {tasks[-1].result['report']}")


@app.command()
def submit(
    work: Annotated[list[str], Argument(metavar="PIPELINE [VAR=VALUE]... | -- COMMAND...")],
    cluster: Annotated[str | None, Option(help="local, slurm, or a profile's YAML file.")] = None,
    folder: Annotated[
        Path | None, Option("--dir", help="The job folder. [default: a new one in eddyline-jobs/]")
    ] = None,
    nodes: Annotated[int | None, Option(min=1)] = None,
    tasks_per_node: Annotated[int | None, Option(min=1, help="[default: one per GPU]")] = None,
    gpus_per_node: Annotated[int | None, Option(min=0)] = None,
    cpus_per_task: Annotated[int | None, Option(min=1)] = None,
    memory: Annotated[str | None, Option(help="Per node, such as 64G.")] = None,
    time: Annotated[str | None, Option(help="Per start: minutes, H:MM:SS or D-H:MM:SS.")] = None,
    partition: str | None = None,
    array: Annotated[int | None, Option(min=1, help="Share the work among this many array tasks.")] = None,
    sweep: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="One task per value; may be repeated.")] = None,
    throttle: Annotated[int | None, Option(min=1, help="The most tasks of an array that run at once.")] = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, print the scripts and queue nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a command or a pipeline, and queue it on Slurm or on this machine."""
    given = dict(locals())
    from jobs.cluster import planning
    from jobs.cluster.profile import Resources

    resources = {key: given[key] for key in Resources.model_fields if given[key] is not None}
    submission = planning.Submission(cluster, resources, array, sweep or [])
    draft = planning.plan(JobFolder(folder or planning.new_folder(work)), work, submission)
    scripts = states.scheduler(draft.plan).check(draft.folder, draft.plan)
    if dry_run:
        emit({"plan": draft.plan, "scripts": scripts}, as_json, "\n".join(scripts))
        return
    draft.write()
    _queued(draft.folder, control.retry(draft.folder), wait, as_json)


def _queued(folder: JobFolder, queued: list[str], wait: bool, as_json: bool) -> None:
    text = f"Queued {len(queued)} task(s). Follow them with: eddyline status {printable(str(folder.path))}"
    emit({"dir": str(folder.path), "queued": queued}, as_json, text if queued else "Nothing needs to run.")
    if wait:
        sys.stdout.flush()
        control.raise_unless_done(folder, control.wait(folder))


@app.command()
def status(folder: Folder, wait: Wait = False, as_json: Json = False) -> None:
    """Show each task's state, with step, loss and ETA, or the first real error."""
    job = JobFolder(folder)
    tasks = control.wait(job) if wait else states.snapshot(job)
    rows = [states.describe(job, task) for task in tasks]
    emit({"dir": str(job.path), "state": states.overall(tasks), "tasks": rows}, as_json, table(states.condensed(rows)))
    if wait:
        control.raise_unless_done(job, tasks)


@app.command()
def logs(
    folder: Folder,
    task: Annotated[
        str | None, Argument(metavar="[TASK]", help="As status names it. [default: the most telling]")
    ] = None,
    rank: Annotated[int | None, Option(min=0, help="[default: the one that failed first, or 0]")] = None,
    lines: Annotated[int, Option(min=1)] = 40,
    as_json: Json = False,
) -> None:
    """Print the end of a task's log."""
    job = JobFolder(folder)
    chosen = states.most_telling(states.snapshot(job), task)
    path = states.scheduler(job.plan).log(job, chosen.task, chosen.failed_rank if rank is None else rank)
    if not path.exists():
        raise InputError(f"{chosen.task.name} has no log yet; it is {chosen.state}")
    with path.open(encoding="utf-8", errors="replace") as file:
        tail = [line.rstrip("\n") for line in deque(file, lines)]
    emit({"task": chosen.task.name, "log": str(path), "lines": tail}, as_json, "\n".join([f"==> {path} <==", *tail]))


@app.command()
def cancel(folder: Folder, as_json: Json = False) -> None:
    """Stop every queued or running task. Training saves first."""
    names = control.cancel(JobFolder(folder))
    emit({"cancelled": names}, as_json, f"Cancelled {len(names)} task(s).")


@app.command()
def retry(folder: Folder, wait: Wait = False, as_json: Json = False) -> None:
    """Queue again what failed or is missing, and whatever waited on it."""
    job = JobFolder(folder)
    _queued(job, control.retry(job), wait, as_json)


@app.command()
def collect(
    folder: Annotated[Path, Argument(metavar="DIR", help="A job folder, a run, or a folder of runs.")],
    as_json: Json = False,
) -> None:
    """Gather all evaluations into one table, and write it as summary.csv, .json and .html."""
    from jobs.report import summary

    found = summary.gather(folder)
    files = summary.write(found, folder)
    missing = "".join(f"\nMISSING {printable(entry['task'])}: {printable(entry['why'])}" for entry in found["missing"])
    emit(found | {"files": files}, as_json, table(summary.readable(found)) + missing)
    if found["missing"]:
        raise Failure(
            f"the table is partial: {len(found['missing'])} task(s) are missing. `eddyline retry` queues failed ones."
        )
