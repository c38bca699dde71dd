"""The commands that queue and follow jobs."""

import sys
from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from datastore import InputError
from jobs.cli.options import Json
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
    from jobs import planning, recipes
    from jobs.cli import pipeline
    from jobs.cluster import control, local, states
    from jobs.cluster.folder import JobFolder

    file = str(recipes.find(method, ["demo"], beside=Path(__file__)))
    folder = JobFolder(out or Path("eddyline-demo", method))
    if not folder.is_job():
        folder = planning.new_folder(folder.path, method)
        planning.draft(folder, pipeline.read_pipeline(file, [], folder.path), "local", {}, [file]).write()
    elif Path(folder.plan.request[0]).parts[-2:] != Path(file).parts[-2:]:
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
    path: Annotated[Path | None, Option("--dir", help="The job folder. [default: a new one in eddyline-jobs/]")] = None,
    nodes: Annotated[int | None, Option(min=1)] = None,
    tasks_per_node: Annotated[int | None, Option(min=1, help="[default: one per GPU]")] = None,
    gpus_per_node: Annotated[str | None, Option(metavar="[TYPE:]N", help="Such as 4, or a100:4.")] = None,
    cpus_per_task: Annotated[int | None, Option(min=1, help="[default: a GPU's share of its node, or 4]")] = None,
    memory: Annotated[str | None, Option(help="Per node, such as 64G. [default: the job's share of the node]")] = None,
    time: Annotated[str | None, Option(help="Per start: minutes, H:MM:SS or D-H:MM:SS. [default: 4 hours]")] = None,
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
    from jobs import planning
    from jobs.cli import pipeline

    given = {
        "nodes": nodes,
        "tasks_per_node": tasks_per_node,
        "gpus_per_node": gpus_per_node,
        "cpus_per_task": cpus_per_task,
        "memory": memory,
        "time": time,
        "partition": partition,
        "throttle": throttle,
    }
    resources = {name: value for name, value in given.items() if value is not None}
    folder = planning.new_folder(path, Path(work[0]).stem)
    if pipeline.is_command(work):
        draft = planning.draft(folder, pipeline.read_command(work, sweep or [], array), cluster, resources, work)
    elif array or sweep:
        raise InputError("--array and --sweep are for one command; a pipeline sets them in its stages")
    else:
        draft = planning.draft(folder, pipeline.read_pipeline(work[0], work[1:], folder.path), cluster, resources, work)
    if dry_run:
        emit({"plan": draft.plan.model_dump(mode="json"), "scripts": draft.scripts}, as_json, "\n".join(draft.scripts))
        return
    draft.write()
    _queue(folder.path, wait, as_json)


def _queue(path: Path, wait: bool, as_json: bool) -> None:
    from jobs.cluster import control
    from jobs.cluster.folder import JobFolder

    folder = JobFolder(path)
    queued = control.retry(folder)
    text = f"Queued {len(queued)} task(s). Follow them with: eddyline status {printable(str(folder.path))}"
    emit({"dir": str(folder.path), "queued": queued}, as_json, text if queued else "Nothing needs to run.")
    if wait:
        sys.stdout.flush()
        control.raise_unless_done(folder, control.wait(folder))


@app.command()
def status(path: Folder, wait: Wait = False, as_json: Json = False) -> None:
    """Show each task's state, with step, loss and ETA, or the first real error."""
    from jobs.cluster import control, states
    from jobs.cluster.folder import JobFolder

    folder = JobFolder(path)
    tasks = control.wait(folder) if wait else states.snapshot(folder)
    rows = [states.describe(task) for task in tasks]
    whole = {"dir": str(folder.path), "state": states.overall(tasks), "tasks": rows}
    emit(whole, as_json, table(states.condensed(rows)))
    if wait:
        control.raise_unless_done(folder, tasks)


@app.command()
def logs(
    path: Folder,
    task: Annotated[
        str | None, Argument(metavar="[TASK]", help="As status names it. [default: the most telling]")
    ] = None,
    rank: Annotated[int | None, Option(min=0, help="[default: the one that failed first, or 0]")] = None,
    lines: Annotated[int, Option(min=1)] = 40,
    as_json: Json = False,
) -> None:
    """Print the end of a task's log."""
    from jobs.cluster import states
    from jobs.cluster.folder import JobFolder

    folder = JobFolder(path)
    chosen = states.most_telling(states.snapshot(folder), task)
    log = states.scheduler(folder.plan).log(folder, chosen.task, chosen.failed_rank if rank is None else rank)
    if not log.exists():
        raise InputError(f"{chosen.task.name} has no log yet; it is {chosen.state}")
    with log.open(encoding="utf-8", errors="replace") as file:
        tail = [line.rstrip("\n") for line in deque(file, lines)]
    emit({"task": chosen.task.name, "log": str(log), "lines": tail}, as_json, "\n".join([f"==> {log} <==", *tail]))


@app.command()
def cancel(path: Folder, as_json: Json = False) -> None:
    """Stop every queued or running task. Training saves first."""
    from jobs.cluster import control
    from jobs.cluster.folder import JobFolder

    names = control.cancel(JobFolder(path))
    emit({"cancelled": names}, as_json, f"Cancelled {len(names)} task(s).")


@app.command()
def retry(path: Folder, wait: Wait = False, as_json: Json = False) -> None:
    """Queue again what failed or is missing, and whatever waited on it."""
    _queue(path, wait, as_json)
