"""The commands that make runs, and that hand them on."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from datastore import Store
from jobs import launch
from jobs.cli.options import AllowMismatch, Json, Nproc, Overrides, Overwrite, RunReference, TimeLimit
from jobs.output import emit, table
from jobs.spawn import fan_out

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
        recipe = recipes.resolve(name, overrides or [])
        emit(recipe.model_dump(), as_json, recipes.to_yaml(recipe).rstrip())
    else:
        names = recipes.shipped() + recipes.shipped("pipelines")
        rows = [
            {"name": n, "description": recipes.read_yaml(recipes.CONFIGS / f"{n}.yaml")["description"]} for n in names
        ]
        emit({"recipes": rows}, as_json, table(rows))


def request_from(params: dict[str, Any]) -> Any:
    """The request that the arguments of `train` describe."""
    from hpc.engine.request import Request
    from hpc.engine.run import Run
    from jobs.recipes import resolve

    recipe = resolve(params["recipe"], params["overrides"] or [])
    switches = {key: params[key] for key in ("init", "overwrite", "allow_mismatch", "profile", "dry_run")}
    return Request(recipe, Store(params["store"]), Run(Path(params["out"])), **switches)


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
) -> None:
    """Train a recipe. Also runs under torchrun, deepspeed, mpiexec and srun."""
    params, stop = dict(locals()), launch.stop_flag(time_limit)
    request = request_from(params)
    request.recipe.check_ranks(max(nproc, launch.rank_and_size()[1]))
    if fan_out(nproc):
        return
    from hpc.engine.start import train
    from hpc.methods import method

    placement = launch.meeting()
    summary = train(request, method(request.recipe.method), placement, stop)
    emit(summary.model_dump(), as_json, shown=placement.rank == 0)


@app.command("import")
def import_(
    checkpoint: Path,
    out: Annotated[Path, Option(metavar="RUN")],
    stats: Annotated[Path | None, Option(help="The authors' statistics file.")] = None,
    store: Annotated[Path | None, Option(help="The store of the data that the weights were trained on.")] = None,
    as_json: Json = False,
) -> None:
    """Make a run from a checkpoint of the papers' own code."""
    from hpc.inference.importing import import_checkpoint

    emit(import_checkpoint(checkpoint, out, Store(store) if store else None, stats).model_dump(), as_json)


@app.command()
def export(
    run: RunReference,
    submission: Annotated[Path, Option(metavar="DIR", help="A new folder for a RealPDE submission.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a forecaster and its adapter as a folder that needs nothing of Eddyline."""
    from hpc.inference.trained import Trained
    from jobs.recipes import parse_overrides

    trained = Trained(run, parse_overrides(overrides or []))
    emit(dict(trained.method.export(trained.recipe, trained.model("cpu", "fp32"), submission)), as_json)


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="RUN_OR_DIR...")],
    out: Annotated[Path | None, Option(help="[default: report.html in the first folder]")] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page about runs or job folders."""
    from jobs.report.page import write_report

    path = write_report(folders, out or folders[0] / "report.html").resolve()
    emit({"report": str(path)}, as_json, str(path))
