"""One table from many evaluations: the mean and spread over seeds, with whatever is missing named."""

import csv
import io
import math
import os
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common import atomic_io
from jobs.cluster import states
from jobs.cluster.folder import JobFolder
from jobs.output import cell, columns, score_rows
from jobs.report.html import render

_SCORING = ("evaluate", "replay")
_SUMMARISING = ("collect", "report")
_READABLE_ROWS = 400
_NAMED_RUNS = 6

#: The labels that an evaluation's rows get, and the evaluation.
Entry = tuple[dict[str, Any], dict[str, Any]]


def gather(folder: Path) -> dict[str, Any]:
    job = JobFolder(folder)
    entries, missing = _from_job(job) if job.plan_file.exists() else _from_runs(folder)
    if not entries and not missing:
        raise InputError(f"{folder} holds no evaluations. Run `eddyline evaluate` first.")
    groups: dict[str, list[Any]] = {}
    for labels, result in entries:
        for row in result["rows"]:
            full = (
                labels
                | {"split": result["split"]}
                | ({"in_sample": True} if result["in_sample"] else {})
                | row["labels"]
            )
            groups.setdefault(repr(full), [full]).append(row["values"])
    rows = []
    for labels, *members in groups.values():
        values, spread = members[0], {}
        if len(members) > 1:
            moments = {name: _moments([member.get(name) for member in members]) for name in columns(members)}
            values, spread = ({name: pair[i] for name, pair in moments.items()} for i in (0, 1))
        rows.append({"labels": labels, "n": len(members), "values": values, "spread": spread})
    return {"complete": not missing, "missing": missing, "rows": rows}


def _moments(values: list[Any]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation. One score that was not finite leaves both undefined."""
    if None in values:
        return None, None
    mean = math.fsum(values) / len(values)
    return mean, math.sqrt(math.fsum((v - mean) ** 2 for v in values) / (len(values) - 1))


def _from_job(folder: JobFolder) -> tuple[list[Entry], list[dict[str, str]]]:
    tasks = [found for found in states.snapshot(folder) if found.task.command not in _SUMMARISING]
    missing = [
        {"task": t.task.name, "why": f"{t.state}: {t.why}" if t.why else t.state} for t in tasks if t.state != "done"
    ]
    whole: dict[str, list[states.TaskState]] = {}
    for found in tasks:
        if found.task.command in _SCORING:
            whole.setdefault(repr((found.task.stage, found.task.labels)), []).append(found)
    entries = []
    for parts in whole.values():
        if any(part.state != "done" for part in parts):
            continue
        task, paths = parts[0].task, {Path(folder.plan["cwd"], part.result["path"]) for part in parts}
        if len(paths) > 1:
            missing.append(
                {"task": task.stage, "why": "its parts scored different weights, as the run was still training"}
            )
        elif result := atomic_io.read_json(*paths) if min(paths).exists() else _merge(folder, task.arguments):
            entries.append(({"stage": task.stage} | {k: v for k, v in task.labels.items() if k != "seed"}, result))
        else:
            missing.append({"task": task.name, "why": f"{min(paths)} has been removed"})
    return entries, missing


def _merge(folder: JobFolder, arguments: list[str]) -> dict[str, Any] | None:
    """Parts that end together on a network file system may each have missed the others' files."""
    from contextlib import chdir

    from jobs.cli.inference import evaluation_from
    from jobs.cluster.commands import Command

    with chdir(folder.plan["cwd"]):
        return evaluation_from(Command.parse(arguments).params).merge()


def _from_runs(folder: Path) -> tuple[list[Entry], list[dict[str, str]]]:
    """Runs whose recipe, store and settings differ only in the seed form one group."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    groups: dict[str, list[tuple[Path, dict[str, Any]]]] = {}
    missing = []
    for record in sorted(file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}run.json")):
        run, about = record.parent, atomic_io.read_json(record)
        files = sorted(run.glob("evaluations/[!.]*.json"), key=lambda file: file.stat().st_mtime_ns)
        unmerged = [parts for parts in run.glob("evaluations/*.parts") if not parts.with_suffix(".json").exists()]
        missing += [{"task": str(parts), "why": "the evaluation is unfinished"} for parts in unmerged]
        missing += [{"task": str(run), "why": "it has no evaluation"}] * (not files and not unmerged)
        trained = {key: value for key, value in about["recipe"].items() if key not in ("seed", "engine")}
        latest = {}
        for result in map(atomic_io.read_json, files):
            latest[
                repr((trained, about["store"], *(result[key] for key in ("store", "split", "settings", "choice"))))
            ] = result
        for key, result in latest.items():
            groups.setdefault(key, []).append((run, result))
    entries = []
    for members in groups.values():
        names = [os.path.relpath(run, folder) if run != folder else run.resolve().name for run, _ in members]
        if len(names) > _NAMED_RUNS:  # each member carries the label, so its length must not grow with their number
            names[_NAMED_RUNS - 1 :] = [f"{len(names) - _NAMED_RUNS + 1} more"]
        for _, result in members:
            labels = {"run": " + ".join(names), "store": Path(result["store"]).name} | result["changed"]
            entries.append((labels | ({"weights": result["choice"]} if result["choice"] else {}), result))
    return entries, missing


def readable(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The first rows, with `mean ± spread` cells. Nobody reads more; the CSV and JSON files have them all."""
    rows = []
    for row in summary["rows"][:_READABLE_ROWS]:
        spread = {name: f"{cell(row['values'][name])} ± {s:.2g}" for name, s in row["spread"].items() if s is not None}
        rows.append({"labels": row["labels"] | {"n": row["n"]}, "values": row["values"] | spread})
    names = sorted(columns([row["labels"] for row in rows]), key=lambda name: name == "n")
    rows = [dict.fromkeys(names) | row for row in score_rows(rows)]
    if (more := len(summary["rows"]) - len(rows)) > 0:
        rows.append({names[0]: f"{more:,} more rows in summary.csv"})
    return rows


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula; a leading apostrophe keeps it text."""
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        try:
            float(value)
        except ValueError:
            return "'" + value
    return value


def write(summary: dict[str, Any], folder: Path) -> list[str]:
    rows, text = summary["rows"], io.StringIO()
    labels, scores = (columns([row[part] for row in rows]) for part in ("labels", "values"))
    spreads = columns([row["spread"] for row in rows])
    writer = csv.writer(text)
    writer.writerow(map(_as_text, [*labels, "n", "complete", *scores, *(f"{name}_std" for name in spreads)]))
    for row in rows:
        about = [*(_as_text(row["labels"].get(name)) for name in labels), row["n"], summary["complete"]]
        writer.writerow([*about, *map(row["values"].get, scores), *map(row["spread"].get, spreads)])
    files = [folder / f"summary.{suffix}" for suffix in ("csv", "json", "html")]
    atomic_io.write_text(files[0], text.getvalue())
    atomic_io.write_json(files[1], summary)
    atomic_io.write_text(files[2], render(folder.resolve().name, [section(summary, folder)]))
    return list(map(str, files))


def section(summary: dict[str, Any], folder: Path) -> dict[str, Any]:
    warnings = [f"Partial: {entry['task']} is missing ({entry['why']})." for entry in summary["missing"]]
    text = ["Mean ± standard deviation over n seeds."]
    return {
        "title": f"Results in {folder.resolve().name}",
        "warnings": warnings,
        "text": text,
        "table": readable(summary),
    }
