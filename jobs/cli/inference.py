"""The commands that put trained weights to work."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from jobs.cli.calls import Call
from jobs.cli.options import (
    AllowMismatch,
    Json,
    Nproc,
    OtherStore,
    Overrides,
    Overwrite,
    Part,
    RunReference,
    TimeLimit,
    settings,
)

app = Typer()


@app.command("replay", help="Another name for evaluate, which streams whole trajectories through a streaming model.")
@app.command()
def evaluate(
    run: RunReference,
    overrides: Overrides = None,
    store: OtherStore = None,
    split: Annotated[str | None, Option(help="train, val, test or all. [default: test]")] = None,
    rounds: Annotated[int | None, Option(min=1, help="For a forecaster: short for rounds=N.")] = None,
    trajectories: Annotated[
        list[str] | None, Option(help="For a streaming model: such as re=12675,21600 or index=3; may be repeated.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: RUN/evaluations]")] = None,
    part: Part = None,
    nproc: Nproc = 1,
    time_limit: TimeLimit = None,
    allow_mismatch: AllowMismatch = False,
    as_json: Json = False,
) -> Call:
    """Score a run beside its baselines. An interrupted evaluation continues."""
    from jobs.specs.inference import EvaluateJob

    changes = settings(overrides)
    if rounds:
        changes["rounds"] = rounds
    if trajectories:
        changes["trajectories"], split = trajectories, split or "all"
    job = EvaluateJob(
        weights=run,
        overrides=changes,
        store=store,
        split=split,
        out=out,
        part=part,
        nproc=nproc,
        time_limit=time_limit,
        allow_mismatch=allow_mismatch,
    )
    return Call(job, as_json)


@app.command()
def score(predictions: Path, targets: Path, overrides: Overrides = None, as_json: Json = False) -> Call:
    """Give RealPDE's official scores of any forecast: .npz files of (window, time, y, x, channel)."""
    from jobs.specs.inference import ScoreJob

    return Call(ScoreJob(predictions=predictions, targets=targets, overrides=settings(overrides)), as_json)


@app.command()
def sample(
    run: RunReference,
    out: Annotated[Path, Option(metavar="PATH", help="A .png for a grid or a scatter; any other name for a store.")],
    overrides: Overrides = None,
    count: Annotated[int, Option("--count", "-n", min=1, max=10_000_000)] = 64,
    part: Part = None,
    nproc: Nproc = 1,
    time_limit: TimeLimit = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> Call:
    """Draw samples; the same ones on any number of ranks. Interrupted sampling continues."""
    from jobs.specs.inference import SampleJob

    job = SampleJob(
        weights=run,
        out=out,
        overrides=settings(overrides),
        count=count,
        part=part,
        nproc=nproc,
        time_limit=time_limit,
        overwrite=overwrite,
    )
    return Call(job, as_json)


@app.command()
def forecast(
    run: RunReference,
    steps: Annotated[int, Option(min=1, max=1_000_000, help="How many frames to forecast.")],
    out: Annotated[Path, Option(metavar="STORE")],
    overrides: Overrides = None,
    store: OtherStore = None,
    start: Annotated[
        int | None, Option(min=0, help="The first frame to forecast. [default: the one after the last]")
    ] = None,
    members: Annotated[
        int | None, Option(min=1, help="An ensemble's members, each a trajectory of the store: short for members=N.")
    ] = None,
    part: Part = None,
    nproc: Nproc = 1,
    allow_mismatch: AllowMismatch = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> Call:
    """Forecast any number of frames into a new store."""
    from jobs.specs.inference import ForecastJob

    job = ForecastJob(
        weights=run,
        steps=steps,
        out=out,
        overrides=settings(overrides) | ({"members": members} if members else {}),
        store=store,
        start=start,
        part=part,
        nproc=nproc,
        allow_mismatch=allow_mismatch,
        overwrite=overwrite,
    )
    return Call(job, as_json)
