"""One table from many evaluations: the mean and spread over seeds, with whatever is missing named."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from datastore import InputError
from hpc.engine.evaluator import Row
from hpc.engine.run import Run
from hpc.inference.results import EvaluationResult, read_result
from jobs.cluster import states
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Task
from jobs.output import columns

if TYPE_CHECKING:
    import pandas

_SCORING = ("evaluate", "replay")
_SUMMARISING = ("collect", "report")
_NAMED_RUNS = 6
#: A sweep's key of such a name, as the `n` of a simulation, would be hidden by the table's own column.
_OWN_COLUMNS = ("n", "complete")

Labels = dict[str, Any]
#: Merges a task's finished parts into the file that they named. Parts that end together on a network file system may
#: each have missed the others' files.
MergeParts = Callable[[JobFolder, Task, Path], None]


class Missing(BaseModel):
    """A task or a run whose scores are not in the table."""

    task: str
    why: str


class SummaryRow(BaseModel):
    """The mean of each score over `n` seeds, and for n > 1 its sample standard deviation."""

    labels: Labels
    n: int
    values: dict[str, int | float | None]
    spread: dict[str, float | None]


class Summary(BaseModel):
    """What summary.json holds."""

    complete: bool
    missing: list[Missing]
    rows: list[SummaryRow]
    notes: list[str]

    def to_pandas(self) -> "pandas.DataFrame":
        """The labels, n, the means, and each spread as NAME_std."""
        import pandas

        spreads = [{f"{name}_std": value for name, value in row.spread.items()} for row in self.rows]
        pairs = zip(self.rows, spreads, strict=True)
        return pandas.DataFrame([row.labels | {"n": row.n} | row.values | spread for row, spread in pairs])


class _Member(NamedTuple):
    run: str
    result: EvaluationResult


@dataclass
class _Group:
    """The evaluations of one experiment, by the digest of their weights."""

    labels: Labels
    members: dict[str, _Member] = field(default_factory=dict)

    @property
    def results(self) -> list[EvaluationResult]:
        return [member.result for member in self.members.values()]

    def runs(self) -> str:
        names = [member.run for member in self.members.values()]
        if len(names) > _NAMED_RUNS:
            names[_NAMED_RUNS - 1 :] = [f"{len(names) - _NAMED_RUNS + 1} more"]
        return " + ".join(names)


@dataclass
class _Gathered:
    groups: dict[str, _Group] = field(default_factory=dict)
    missing: list[Missing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, labels: Labels, run: str, result: EvaluationResult) -> None:
        group = self.groups.setdefault(repr((labels, result.experiment)), _Group(labels))
        first = group.members.setdefault(result.weights, _Member(run, result))
        if first.result is not result:
            self.notes.append(f"{run} has the same weights as {first.run}, so they count once.")


def runs_in(folder: Path) -> list[Run]:
    """The folder if it is a run, and the runs up to two levels below it."""
    records = sorted(file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}run.json"))
    return [run for run in (Run(record.parent) for record in records) if run.exists()]


def runs_of(folder: JobFolder) -> list[Run]:
    """The runs that a job folder's tasks have begun."""
    return [run for run in (Run(Path(task.run)) for task in folder.tasks.values() if task.run) if run.exists()]


def results_of(run: Run) -> dict[Path, EvaluationResult]:
    """A run's evaluations by their files, oldest first. Any other file that lies among them is passed over."""
    found = {}
    for file in sorted(run.evaluations.glob("[!.]*.json"), key=lambda file: file.stat().st_mtime_ns):
        if b'"eddyline_format"' in file.read_bytes():
            found[file] = read_result(file)
    return found


def gather(folder: Path, merge_parts: MergeParts) -> Summary:
    """The table of a job folder, a run or a folder of runs. Only the seeds of one experiment share a row."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    job, found = JobFolder(folder), _Gathered()
    if job.is_job():
        _from_job(job, merge_parts, found)
    else:
        _from_runs(runs_in(folder), folder, found)
    if not found.groups and not found.missing:
        raise InputError(f"{folder} holds no evaluations. Run `eddyline evaluate` first.")
    _tell_apart(found.groups.values())
    rows = [row for group in found.groups.values() for row in _rows(group)]
    return Summary(complete=not found.missing, missing=found.missing, rows=rows, notes=list(dict.fromkeys(found.notes)))


def _from_job(folder: JobFolder, merge_parts: MergeParts, found: _Gathered) -> None:
    tasks = [task for stage in folder.plan.stages if stage.command not in _SUMMARISING for task in stage.tasks]
    wholes: dict[str, list[states.TaskState]] = {}
    for state in states.snapshot(folder, tasks):
        if state.state != "done":
            why = f"{state.state}: {state.why}" if state.why else state.state
            found.missing.append(Missing(task=state.task.name, why=why))
        if folder.stages[state.task.stage].command in _SCORING:
            job = {name: value for name, value in (state.task.job or {}).items() if name != "part"}
            wholes.setdefault(repr((state.task.stage, state.task.labels, job)), []).append(state)
    if not wholes:  # it only trains, and its runs may have been evaluated since
        runs = runs_of(folder)
        _from_runs(runs if any(map(results_of, runs)) else [], folder.plan.cwd, found)
    for parts in wholes.values():
        if any(part.state != "done" for part in parts):
            continue
        task, (path, *others) = parts[0].task, {folder.plan.cwd / part.result["path"] for part in parts}
        if others:
            why = "its parts scored different weights, or timed them on different devices"
            found.missing.append(Missing(task=task.stage, why=why))
            continue
        if not path.exists() and path.with_suffix(".parts").exists():
            merge_parts(folder, task, path)
        if not path.exists():
            found.missing.append(Missing(task=task.name, why=f"{path} has been removed"))
            continue
        result = read_result(path)
        swept = {f"sweep.{key}" if key in _OWN_COLUMNS else key: value for key, value in task.labels.items()}
        labels = {"stage": task.stage} | {key: value for key, value in swept.items() if key != "seed"}
        found.add(labels, _name(Path(result.run), folder.path), result)


def _from_runs(runs: Sequence[Run], folder: Path, found: _Gathered) -> None:
    for run in runs:
        results = results_of(run)
        unmerged = [parts for parts in run.evaluations.glob("*.parts") if not parts.with_suffix(".json").exists()]
        found.missing += [Missing(task=str(parts), why="the evaluation is unfinished") for parts in unmerged]
        if not results and not unmerged:
            found.missing.append(Missing(task=str(run.path), why="it has no evaluation"))
        latest = {result.experiment: result for result in results.values()}
        for result in latest.values():
            found.add({}, _name(run.path, folder), result)
    for group in found.groups.values():
        first = group.results[0]
        group.labels = {"run": group.runs(), "store": Path(first.store).name} | first.changed
        if first.choice:
            group.labels["weights"] = first.choice


def _name(run: Path, folder: Path) -> str:
    """The run's path from the nearest folder that holds both it and `folder`, or its own name if it is that."""
    run, folder = run.absolute(), folder.absolute()
    shared = Path(os.path.commonpath([run, folder]))
    return run.resolve().name if run == shared else str(run.relative_to(shared))


#: What is added to the labels of groups that would look alike, in turn, as far as it differs among them.
_DISTINCTIONS: list[Callable[[_Group], Labels]] = [
    lambda group: {"run": group.runs()},
    lambda group: group.results[0].changed,
    lambda group: {"step": max(result.step for result in group.results)},
    lambda group: {"store": group.results[0].store},
    lambda group: {"experiment": group.results[0].experiment[:8]},
]


def _tell_apart(groups: Iterable[_Group]) -> None:
    for distinction in _DISTINCTIONS:
        alike: dict[str, list[_Group]] = {}
        for group in groups:
            alike.setdefault(repr((group.labels, group.results[0].split)), []).append(group)
        for several in alike.values():
            if len(several) > 1 and len({repr(distinction(group)) for group in several}) > 1:
                for group in several:
                    group.labels = group.labels | distinction(group)


def _rows(group: _Group) -> list[SummaryRow]:
    labels = group.labels | {"split": group.results[0].split}
    if any(result.in_sample for result in group.results):
        labels["in_sample"] = True
    lines: dict[str, list[Row]] = {}
    for result in group.results:
        for row in result.rows:
            lines.setdefault(repr(row.labels), []).append(row)
    rows = []
    for seeds in lines.values():
        values, spread = seeds[0].values, {}
        if len(seeds) > 1:
            names = columns([seed.values for seed in seeds])
            pairs = {name: _mean_and_deviation([seed.values.get(name) for seed in seeds]) for name in names}
            values = {name: mean for name, (mean, _) in pairs.items()}
            spread = {name: deviation for name, (_, deviation) in pairs.items()}
        rows.append(SummaryRow(labels=labels | seeds[0].labels, n=len(seeds), values=values, spread=spread))
    return rows


def _mean_and_deviation(values: list[Any]) -> tuple[float | None, float | None]:
    """The deviation is the sample's. One score that was not finite leaves both undefined."""
    if None in values:
        return None, None
    mean = math.fsum(values) / len(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))
