"""The report: each run's training curves and evaluations, under a job folder's table if there is one."""

import base64
import os
import tempfile
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.animation import Animation
from matplotlib.figure import Figure

from datastore import InputError
from datastore.common import ownership
from hpc.engine import plugins
from hpc.engine.run import Run, read_lines
from hpc.inference.results import EvaluationResult, read_details
from hpc.methods import method
from jobs import recipes
from jobs.cluster.folder import JobFolder
from jobs.output import cell, columns, score_rows
from jobs.report import summary, tables
from jobs.report.html import Section, render

#: Beyond these, further runs and evaluations get their tables but no pictures.
_ILLUSTRATED_RUNS, _ILLUSTRATED_EVALUATIONS = 12, 3
#: A short curve shows every step. A longer one shows means of at least four steps, and at most this many of them.
_SHORT_CURVE, _CURVE_POINTS = 40, 400

#: A line of metrics.jsonl or validation.jsonl.
Logged = dict[str, Any]


def write_report(folders: Sequence[Path], out: Path | None, merge_parts: summary.MergeParts) -> Path:
    """Writes the page, by default as report.html in the first folder, and gives its path."""
    out = out or ownership.free_name(folders[0] / "report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: name an .html file")
    ownership.check_file(out)
    sections, runs = [], list[Run]()
    for folder in folders:
        if Run(folder).exists():
            runs.append(Run(folder))
            continue
        job = JobFolder(folder)
        found = (summary.runs_of(job) if job.is_job() else []) + summary.runs_in(folder)
        runs += found
        try:
            sections.append(tables.section(summary.gather(folder, merge_parts), folder))
        except InputError:
            if not found:
                raise InputError(f"{folder} is neither a run, a job folder nor a folder of runs") from None
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        for index, (path, name) in enumerate(_names([run.path for run in runs]).items()):
            sections += _run_sections(Run(path), name, index < _ILLUSTRATED_RUNS)
    ownership.write_text(out, render(", ".join(_names(folders).values()), sections))
    return out


def _names(folders: Sequence[Path]) -> dict[Path, str]:
    """Each distinct folder, with as much of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths] or [Path("/")])
    return {path: str(path.relative_to(shared)) for path in paths}


def _run_sections(run: Run, name: str, illustrated: bool) -> list[Section]:
    sections = [_training(run, name, illustrated)]
    for index, (file, result) in enumerate(reversed(summary.results_of(run).items())):
        section = _evaluation(name, result)
        if illustrated and index < _ILLUSTRATED_EVALUATIONS:
            with plugins.never_from(run.path):
                section.figures = _embedded(method(result.method).figures(result.rows, read_details(file)))
        sections.append(section)
    return sections


def _training(run: Run, name: str, illustrated: bool) -> Section:
    recipe, steps, checks = run.record.recipe, read_lines(run.metrics), read_lines(run.validation)
    section = Section(f"Training of {name}", text=[recipe["description"]], recipe=recipes.to_yaml(recipe))
    if not steps:
        return section
    done, batch = steps[-1]["step"], recipe["train"]["batch"]
    speed = float(np.median([step["samples_per_s"] for step in steps]))
    memory = max(step["peak_memory_gb"] for step in steps)
    section.text.append(
        f"{done:,} of {run.record.steps:,} steps at a global batch of {batch}: {cell(speed)} samples/s (about "
        f"{timedelta(seconds=round(done * batch / speed))} in all), with a peak of {memory:.1f} GiB on rank 0."
    )
    if done < run.record.steps:
        section.warnings.append("This run has not finished.")
    section.table = _validation_rows(run, checks)
    if illustrated:
        section.figures = _embedded([("Progress", _curves(steps, checks))])
    return section


def _validation_rows(run: Run, checks: list[Logged]) -> list[dict[str, Any]]:
    """The scores on the validation split at the best step and at the last."""
    if not checks:
        return []
    best = run.manifest(run.steps()[0]).state.best_step if run.steps() else None
    chosen = {"best": next((check for check in checks if check["step"] == best), None), "last": checks[-1]}
    return [
        {"validation": label} | {key: value for key, value in check.items() if key != "seconds"}
        for label, check in chosen.items()
        if check
    ]


def _evaluation(run: str, result: EvaluationResult) -> Section:
    origin = "simulated data" if result.source.startswith("simulated") else f"converted from {result.source}"
    about = f"{result.items} item(s) of {Path(result.store).name} ({origin}); splits {result.split_origin}."
    changed = "".join(f", {key}={value}" for key, value in result.changed.items())
    detailed = any("." in name for row in result.rows for name in row.values)
    return Section(
        f"{run} at step {result.step}: {result.split} split{changed}",
        warnings=["In-sample: the model was trained on these frames."] if result.in_sample else [],
        text=[about, *result.notes],
        table=score_rows(result.rows),
        more=score_rows(result.rows, detailed=True) if detailed else [],
    )


def _curves(steps: list[Logged], checks: list[Logged]) -> Figure:
    figure = Figure((11, 3), layout="constrained")
    panels = figure.subplots(1, 3 if checks else 2)
    count = len(steps) if len(steps) <= _SHORT_CURVE else min(_CURVE_POINTS, len(steps) // 4)
    for axes, key, title in ((panels[0], "loss", "loss"), (panels[-1], "grad_norm", "gradient norm before clipping")):
        points = np.array([(step["step"], step[key]) for step in steps], float)
        x, y = np.array([part.mean(0) for part in np.array_split(points, count)]).T
        axes.plot(x, y, lw=1)
        axes.set(title=title, xlabel="step", yscale=_scale(y))
    if checks:
        names = [name for name in columns(checks) if name not in ("step", "seconds")]
        scores = np.array([[check.get(name) for name in names] for check in checks], float)
        panels[1].plot([check["step"] for check in checks], scores, ".-")
        panels[1].set(title="validation (EMA)", xlabel="step", yscale=_scale(scores))
        panels[1].legend(names)
    return figure


def _scale(values: np.ndarray) -> str:
    """Logarithmic for positive values that span more than a decade."""
    return "log" if np.nanmax(values, initial=0) > 10 * np.nanmin(values, initial=np.inf) > 0 else "linear"


def _embedded(figures: Iterable[tuple[str, Figure | Animation]]) -> list[tuple[str, str]]:
    """Each figure as a PNG, or animation as a GIF, in a data URL."""
    embedded = []
    with tempfile.TemporaryDirectory() as scratch:
        for caption, figure in figures:
            path = Path(scratch, "figure.png" if isinstance(figure, Figure) else "figure.gif")
            if isinstance(figure, Figure):
                figure.savefig(path, dpi=95)
            else:
                figure.save(path, "pillow", dpi=80)
            encoded = base64.b64encode(path.read_bytes()).decode()
            embedded.append((caption, f"data:image/{path.suffix[1:]};base64,{encoded}"))
    return embedded
