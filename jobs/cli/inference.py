"""The commands that put trained weights to work."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from datastore import InputError
from datastore.common.progress import Progress
from jobs import launch
from jobs.cli.data import write_store
from jobs.cli.options import (
    AllowMismatch,
    Json,
    Nproc,
    OtherStore,
    Overrides,
    Overwrite,
    Part,
    Results,
    RunReference,
    Split,
    TimeLimit,
)
from jobs.output import emit, fields, score_rows, table
from jobs.spawn import fan_out

app = Typer()


def evaluation_from(params: dict[str, Any]) -> Any:
    """The evaluation that the arguments of `evaluate` describe."""
    from hpc.inference.evaluation import Evaluation
    from jobs.recipes import parse_overrides

    overrides = [*(params["overrides"] or []), *([f"rounds={params['rounds']}"] if params.get("rounds") else [])]
    overrides += [f"trajectories={json.dumps(list(params['trajectories']))}"] if params.get("trajectories") else []
    split = params["split"] or ("all" if params.get("trajectories") else None)
    store, out = (params[key] and Path(params[key]) for key in ("store", "out"))
    return Evaluation(params["run"], store, split, parse_overrides(overrides), params["allow_mismatch"], out)


def _my_part(part: str | None) -> tuple[int, int]:
    """This process's part of the work: its rank within its array element."""
    match = re.fullmatch(r"(\d+)/(\d+)", part or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--part {part}: write I/N, with I from 0 to N - 1")
    rank, size = launch.rank_and_size()
    return int(match[1]) + int(match[2]) * rank, int(match[2]) * size


def _load(trained: Any) -> Any:
    import torch

    torch.set_num_threads(launch.threads())
    return trained.model(placement=launch.placement())


def _shared_work(params: dict[str, Any], make: Callable[[dict[str, Any]], Any]) -> tuple[Any, Any]:
    """Does this process's part of an evaluation or a sampling. Gives it, and its whole result if there is one yet."""
    stop, part = launch.stop_flag(params["time_limit"]), _my_part(params["part"])
    work = make(params)
    if not fan_out(params["nproc"]):
        with Progress("items", launch.rank_and_size()[0] == 0) as progress:
            work.run(part, lambda: _load(work.trained), stop, progress)
    if (result := work.merge()) is None:
        left = len(work.queue.missing())
        text = f"This part is done; {left} of {len(work.queue.files)} items are left to other parts."
        partial = {"path": str(work.path), "complete": False, "missing": left}
        emit(partial, params["as_json"], text, launch.rank_and_size()[1] == 1)
    return work, result


def run_evaluation(params: dict[str, Any]) -> None:
    evaluation, result = _shared_work(params, evaluation_from)
    if result is None:
        return
    path = str(evaluation.path)
    result = result.model_dump() | {"path": path, "complete": True}
    split = (
        f"{result['split']} ({result['split_origin']})"
        + ", IN-SAMPLE: the model trained on these frames" * result["in_sample"]
    )
    about = fields({"step": result["step"], "split": split, "items": result["items"], "saved": path})
    emit(result, params["as_json"], f"{table(score_rows(result['rows']))}\n\n{about}", not launch.spawned())


@app.command()
def evaluate(
    run: RunReference,
    overrides: Overrides = None,
    store: OtherStore = None,
    split: Split = None,
    rounds: Annotated[int | None, Option(min=1, help="Short for rounds=N.")] = None,
    out: Results = None,
    part: Part = None,
    nproc: Nproc = 1,
    time_limit: TimeLimit = None,
    allow_mismatch: AllowMismatch = False,
    as_json: Json = False,
) -> None:
    """Score a run beside its baselines. An interrupted evaluation continues."""
    run_evaluation(dict(locals()))


@app.command()
def replay(
    run: RunReference,
    overrides: Overrides = None,
    store: OtherStore = None,
    out: Results = None,
    split: Split = None,
    trajectories: Annotated[
        list[str] | None, Option(help="Such as re=12675,21600 or index=3; may be repeated.")
    ] = None,
    part: Part = None,
    nproc: Nproc = 1,
    time_limit: TimeLimit = None,
    allow_mismatch: AllowMismatch = False,
    as_json: Json = False,
) -> None:
    """Stream whole trajectories through a forecaster and its adapter, and score it beside trivial baselines."""
    run_evaluation(dict(locals()))


@app.command()
def score(predictions: Path, targets: Path, overrides: Overrides = None, as_json: Json = False) -> None:
    """Give RealPDE's official scores of any forecast: .npz files of (window, time, y, x, channel)."""
    from hpc.methods import method
    from jobs.recipes import parse_overrides

    emit(dict(method("streaming").score_files(predictions, targets, parse_overrides(overrides or [])) or {}), as_json)


def sampling_from(params: dict[str, Any]) -> Any:
    """The sampling that the arguments of `sample` describe."""
    from hpc.inference.sampling import Sampling
    from jobs.recipes import parse_overrides

    overrides = parse_overrides(params["overrides"] or [])
    return Sampling(params["run"], params["count"], Path(params["out"]), overrides, params["overwrite"])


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
) -> None:
    """Draw samples; the same ones on any number of ranks. Interrupted sampling continues."""
    _, result = _shared_work(dict(locals()), sampling_from)
    if result:
        emit({"path": str(out), "complete": True} | result.model_dump(), as_json, shown=not launch.spawned())


def forecast_from(params: dict[str, Any]) -> Any:
    """The origin that the arguments of `forecast` describe."""
    from hpc.inference.forecast import forecast_origin
    from hpc.inference.trained import Trained
    from jobs.recipes import parse_overrides

    trained = Trained(params["run"], parse_overrides(params["overrides"] or []))
    source = trained.store(params["store"] and Path(params["store"]), params["allow_mismatch"])
    return forecast_origin(trained, source, params["start"], params["steps"], lambda: _load(trained))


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
    allow_mismatch: AllowMismatch = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Forecast any number of frames into a new store."""
    params, stop = dict(locals()), launch.stop_flag()
    launch.single("forecast")
    write_store(forecast_from(params), out, stop, overwrite, as_json)
