"""The commands that make runs, hand them on and report on them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from datastore import InputError
from jobs.cli.calls import Call
from jobs.cli.options import AllowMismatch, Json, Nproc, Overrides, Overwrite, RunReference, TimeLimit, settings
from jobs.output import emit, table

app = Typer()


@app.command()
def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]")] = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """List the shipped recipes and pipelines, or print one recipe fully resolved."""
    from jobs import recipes

    if name and name in recipes.shipped("pipelines", "clusters"):
        path = recipes.CONFIGS / f"{name}.yaml"
        emit(recipes.read_yaml(path), as_json, path.read_text("utf-8").rstrip())
    elif name:
        recipe = recipes.resolve(name, overrides or []).model_dump(mode="json")
        emit(recipe, as_json, recipes.to_yaml(recipe).rstrip())
    else:
        files = {name: recipes.CONFIGS / f"{name}.yaml" for name in recipes.shipped() + recipes.shipped("pipelines")}
        rows = [{"name": name, "description": recipes.read_yaml(file)["description"]} for name, file in files.items()]
        emit({"recipes": rows}, as_json, table(rows))


@app.command()
def train(
    recipe: Annotated[
        str, Argument(metavar="RECIPE", help="A YAML file, or a shipped name such as refiner/paper-fit.")
    ],
    store: Annotated[Path, Option()],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. If it holds this run, training continues.")],
    overrides: Overrides = None,
    nproc: Nproc = 1,
    init: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights and EMA.")] = None,
    time_limit: TimeLimit = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check recipe, store, batch and memory; write nothing.")] = False,
    profile: Annotated[bool, Option("--profile", help="Write a trace of one step into the run folder.")] = False,
    allow_mismatch: AllowMismatch = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> Call:
    """Train a recipe. Also runs under torchrun, deepspeed, mpiexec and srun."""
    from jobs.specs.runs import TrainJob

    job = TrainJob(
        recipe=recipe,
        store=store,
        out=out,
        overrides=settings(overrides),
        nproc=nproc,
        init=init,
        time_limit=time_limit,
        dry_run=dry_run,
        profile=profile,
        allow_mismatch=allow_mismatch,
        overwrite=overwrite,
    )
    return Call(job, as_json)


@app.command("import")
def import_(
    checkpoint: Path,
    out: Annotated[Path, Option(metavar="RUN")],
    stats: Annotated[Path | None, Option(help="The authors' statistics file.")] = None,
    store: Annotated[Path | None, Option(help="The store of the data that the weights were trained on.")] = None,
    as_json: Json = False,
) -> Call:
    """Make a run from a checkpoint of the papers' own code."""
    from jobs.specs.runs import ImportJob

    return Call(ImportJob(checkpoint=checkpoint, out=out, stats=stats, store=store), as_json)


@app.command()
def export(
    run: RunReference,
    submission: Annotated[Path, Option(metavar="DIR", help="A new folder for a RealPDE submission.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> Call:
    """Write a forecaster and its adapter as a folder that needs nothing of Eddyline."""
    from jobs.specs.runs import ExportJob

    return Call(ExportJob(weights=run, submission=submission, overrides=settings(overrides)), as_json)


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="RUN_OR_DIR...")],
    out: Annotated[Path | None, Option(help="[default: report.html in the first folder]")] = None,
    as_json: Json = False,
) -> Call:
    """Write one self-contained HTML page about runs or job folders."""
    from jobs.specs.reports import ReportJob

    return Call(ReportJob(folders=folders, out=out), as_json)


@app.command()
def collect(
    folder: Annotated[Path, Argument(metavar="DIR", help="A job folder, a run, or a folder of runs.")],
    as_json: Json = False,
) -> Call:
    """Gather all evaluations into one table, and write it as summary.csv, .json and .html."""
    from jobs.specs.reports import CollectJob

    return Call(CollectJob(folder=folder), as_json)


@app.command()
def doctor(
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="Where to try locking. [default: here]")] = Path(),
    nproc: Nproc = 1,
    as_json: Json = False,
) -> Call:
    """Say what this node will use and what is wrong. On several ranks, also time an all-reduce."""
    from jobs.specs.doctor import DoctorJob

    return Call(DoctorJob(folder=folder, nproc=nproc), as_json)


@app.command()
def run(
    file: Annotated[Path, Argument(metavar="JOB.json")],
    nproc: Annotated[int | None, Option(min=1, help="Start this many ranks on this machine.")] = None,
    as_json: Json = False,
) -> Call:
    """Run a job that was saved from Python."""
    from jobs.specs import load_job
    from jobs.specs.base import ParallelJob

    job = load_job(file)
    if nproc and not isinstance(job, ParallelJob):
        raise InputError(f"`{job.command}` has no --nproc")
    return Call(job.changed(nproc=nproc) if nproc else job, as_json)
