"""The report: each run's training curves and evaluations, under a job folder's table if there is one."""

import base64
import os
import tempfile
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from datastore import InputError
from datastore.common import atomic_io
from hpc.engine.run import Run, read_lines
from hpc.inference.results import read_details, read_result
from hpc.methods import method
from jobs.cluster.folder import JobFolder
from jobs.output import cell, score_rows
from jobs.report import summary
from jobs.report.html import render

#: Beyond these, further runs and evaluations get their tables but no pictures.
_ILLUSTRATED_RUNS, _ILLUSTRATED_EVALUATIONS = 12, 3
_CURVE_POINTS = 400


def write_report(folders: list[Path], out: Path) -> Path:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: name an .html file")
    sections, runs = [], list[Path]()
    for folder in folders:
        if Run(folder).record_file.exists():
            runs.append(folder)
            continue
        job = JobFolder(folder)
        trained = [Path(task.run) for task in job.tasks.values() if task.run] if job.plan_file.exists() else []
        inside = [file.parent for depth in ("*", "*/*") for file in sorted(folder.glob(f"{depth}/run.json"))]
        runs += [run for run in trained + inside if Run(run).record_file.exists()]
        try:
            sections.append(summary.section(summary.gather(folder), folder))
        except InputError:
            if not trained + inside:
                raise InputError(f"{folder} is neither a run, a job folder nor a folder of runs") from None
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        for index, (path, name) in enumerate(_names(runs).items()):
            sections += _run_sections(Run(path), name, index < _ILLUSTRATED_RUNS)
    atomic_io.write_text(out, render(", ".join(_names(folders).values()), sections))
    return out


def _names(folders: list[Path]) -> dict[Path, str]:
    """Each distinct folder, with as much of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths] or [Path("/")])
    return {path: str(path.relative_to(shared)) for path in paths}


def _run_sections(run: Run, name: str, illustrated: bool) -> list[dict[str, Any]]:
    recipe, steps, checks = run.record.recipe, read_lines(run.metrics), read_lines(run.validation)
    first: dict[str, Any] = {
        "title": f"Training of {name}",
        "recipe": run.config.read_text("utf-8"),
        "text": [recipe["description"]],
    }
    if steps:
        speed = float(np.median([step["samples_per_s"] for step in steps]))
        seconds = timedelta(seconds=round(steps[-1]["step"] * recipe["train"]["batch"] / speed))
        memory = max(step["peak_memory_gb"] for step in steps)
        first["text"].append(
            f"{steps[-1]['step']:,} of {run.record.steps:,} steps at a global batch of {recipe['train']['batch']}: "
            f"{cell(speed)} samples/s (about {seconds} in all), with a peak of {memory:.1f} GiB on rank 0."
        )
        first["warnings"] = ["This run has not finished."] * (steps[-1]["step"] < run.record.steps)
        first["figures"] = _embedded([("Progress", _curves(steps, checks))] if illustrated else [])
    files = sorted(run.evaluations.glob("[!.]*.json"), key=lambda file: -file.stat().st_mtime_ns)
    return [
        first,
        *(_evaluation(name, f, illustrated and i < _ILLUSTRATED_EVALUATIONS) for i, f in enumerate(files)),
    ]


def _evaluation(run: str, file: Path, illustrated: bool) -> dict[str, Any]:
    result = atomic_io.read_json(file)
    origin = "simulated data" if result["source"].startswith("simulated") else f"converted from {result['source']}"
    about = f"{result['items']} item(s) of {Path(result['store']).name} ({origin}); splits {result['split_origin']}."
    changed = "".join(f", {key}={value}" for key, value in result["changed"].items())
    detailed = any("." in name for row in result["rows"] for name in row["values"])
    return {
        "title": f"{run} at step {result['step']}: {result['split']} split{changed}",
        "warnings": ["In-sample: the model was trained on these frames."] * result["in_sample"],
        "text": [about, *result["notes"]],
        "table": score_rows(result["rows"]),
        "more": score_rows(result["rows"], detailed=True) if detailed else [],
        "figures": _embedded(
            method(result["method"]).figures(read_result(file).rows, read_details(file)) if illustrated else []
        ),
    }


def _curves(steps: list[dict[str, Any]], checks: list[dict[str, Any]]) -> Figure:
    figure = Figure((11, 3), layout="constrained")
    panels = figure.subplots(1, 3 if checks else 2)
    bins = np.array_split(
        np.arange(len(steps)), min(_CURVE_POINTS, -(-len(steps) // 4) if len(steps) > 40 else len(steps))
    )
    for axes, key, title in ((panels[0], "loss", "loss"), (panels[-1], "grad_norm", "gradient norm before clipping")):
        points = np.array([(step["step"], step[key]) for step in steps], float)
        x, y = np.array([points[part].mean(0) for part in bins]).T
        axes.plot(x, y, lw=1)
        wide = np.nanmax(y, initial=0) > 10 * np.nanmin(y, initial=np.inf) > 0
        axes.set(title=title, xlabel="step", yscale="log" if wide else "linear")
    if checks:
        for key in [key for key in checks[0] if key not in ("step", "seconds")]:
            panels[1].plot(*np.array([(check["step"], check[key]) for check in checks], float).T, ".-", label=key)
        panels[1].set(title="validation (EMA)", xlabel="step")
        panels[1].legend()
    return figure


def _embedded(figures: Iterable[tuple[str, Any]]) -> list[tuple[str, str]]:
    """Each figure as a PNG, or animation as a GIF, in a data URL."""
    embedded = []
    with tempfile.TemporaryDirectory() as scratch:
        for caption, figure in figures:
            path = Path(scratch, "figure.png" if isinstance(figure, Figure) else "figure.gif")
            if isinstance(figure, Figure):
                figure.savefig(path, dpi=95)
            else:
                figure.save(path, "pillow", dpi=80)
            embedded.append(
                (caption, f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}")
            )
    return embedded
