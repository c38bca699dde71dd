"""Puts files together into trajectories: one file per frame, per stretch of time, per variable or per run."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from datastore.common.errors import InputError
from datastore.convert import timeline
from datastore.convert.readers import naming
from datastore.convert.readers.contents import Contents, Field
from datastore.format.metadata import Parameter

T = TypeVar("T")
#: Stamps of one frame may differ by this share of a step, as rounding makes them.
_SAME_TIME = 0.1


class Placed(NamedTuple):
    """Where a field's frames lie in a trajectory."""

    field: Field
    #: Which of the file's trajectories this is.
    sample: int
    frames: range


@dataclass
class Run:
    """One trajectory, before any gaps in its times have cut it."""

    #: The first of its files.
    path: Path
    name: str
    time: np.ndarray
    #: False if `time` only numbers the frames.
    timed: bool
    fields: list[Placed]
    constants: list[Placed]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    split: str | None = None


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _channel_names(file: Contents) -> tuple[str, ...]:
    return tuple(sorted(channel.name for each in file.fields for channel in each.channels))


def _check_same_constants(first: Contents, other: Contents) -> None:
    ours, theirs = ({each.variable.name: each.variable for each in file.constants} for file in (first, other))
    for name in ours.keys() & theirs.keys():
        if not ours[name].equals(theirs[name]):
            raise InputError(
                f"{first.path} and {other.path} follow each other in time, but differ in {name}, which has no time "
                "axis. Put separate runs in separate folders, or leave it out with --var."
            )


def _joined(files: Sequence[Contents], time: np.ndarray, timed: bool, name: str, sample: int = 0) -> Run:
    """A run of files that follow each other. It has the parameters on which they all agree."""
    edges = np.cumsum([0, *(file.frames for file in files)]).tolist()
    spans = itertools.starmap(range, itertools.pairwise(edges))
    fields = [Placed(each, sample, span) for file, span in zip(files, spans, strict=True) for each in file.fields]
    for file in files[1:]:
        _check_same_constants(files[0], file)
    constants = [Placed(each, sample, range(1)) for each in files[0].constants]
    first, *others = (file.parameters_of(sample) for file in files)
    parameters = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return Run(files[0].path, name, time, timed, fields, constants, parameters)


def _runs_within(file: Contents, dt: float | None) -> list[Run]:
    """The trajectories of a file that holds whole ones."""
    runs = []
    for sample in range(file.samples):
        time = np.arange(file.frames) * (dt or file.dt or 1.0)
        if file.time is not None:
            stated = file.time[sample] if file.time.ndim == 2 else file.time
            if not dt:
                time = stated
            elif len(stated) == file.frames and timeline.has_gaps(stated):
                time = timeline.with_step(stated, dt)
        if len(time) != file.frames:
            raise InputError(f"{file.path} has {len(time)} times for {file.frames} frames. --dt sets the step.")
        name = naming.stem(file.path) + (f"[{sample}]" if file.samples > 1 else "")
        runs.append(_joined([file], time, bool(dt or file.dt) or file.time is not None, name, sample))
    return runs


def _in_time_order(files: Sequence[Contents], dt: float | None, name: str) -> Run | None:
    """One run of all the files, if each states its times and no two overlap."""
    stated = [(file.time.ravel(), file) for file in files if file.time is not None and file.samples == 1]
    if len(stated) < len(files):
        return None
    stated.sort(key=lambda pair: pair[0][0])
    time = np.concatenate([times for times, _ in stated])
    if not (np.diff(time) > 0).all():
        return None
    return _joined([file for _, file in stated], timeline.with_step(time, dt) if dt else time, True, name)


def _in_name_order(files: Sequence[Contents], numbers: Sequence[float], dt: float | None, name: str) -> Run:
    """A run of files of one frame each, by the numbers in their names. Numbers with a fraction are times."""
    time = np.array(numbers)
    for index in np.flatnonzero(np.diff(time) == 0).tolist():
        raise InputError(f"{files[index].path} and {files[index + 1].path} are the same frame")
    timed = bool(dt) or bool((time % 1).any())
    if dt or not timed:
        time = timeline.with_step(time, dt or 1.0)
    return _joined(files, time, timed, name)


def _runs_of_like_files(files: Sequence[Contents], dt: float | None, folder: str) -> list[Run]:
    """From the files of one folder that hold the same channels."""
    if len(files) > 1 and (whole := _in_time_order(files, dt, folder)):
        return [whole]
    runs = [run for file in files if not file.is_one_frame for run in _runs_within(file, dt)]
    frames = {file.path: file for file in files if file.is_one_frame}
    all_series = naming.series(list(frames))
    if len(all_series) == len(frames) > 1:
        first, second, *_ = frames
        raise InputError(f"{first} and {second} hold a frame each, but neither times nor numbers give their order")
    for series in all_series:
        members = [frames[path] for path in series]
        name = folder if len(all_series) == 1 else naming.stem(members[0].path)
        runs.append(_in_time_order(members, dt, name) or _in_name_order(members, list(series.values()), dt, name))
    return runs


def _same_times(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """To within a share of a step. Dates are such large numbers that a share of their size would be hours."""
    if ours.shape != theirs.shape:
        return False
    slack = _SAME_TIME * np.abs(np.diff(ours)).min() if len(ours) > 1 else min(1e-6 * abs(ours[0]), _SAME_TIME)
    return bool((np.abs(ours - theirs) <= slack).all())


def _runs_of_folder(files: Sequence[Contents], dt: float | None, folder: str) -> list[Run]:
    """Files that hold different channels, such as u.nc and v.nc, fill in the same runs."""
    kinds = _grouped(files, _channel_names)
    for (first, *_), (second, *_) in itertools.combinations(kinds, 2):
        if set(_channel_names(first)) & set(_channel_names(second)):
            raise InputError(
                f"{first.path} holds {', '.join(_channel_names(first))}, but {second.path} holds "
                f"{', '.join(_channel_names(second))}. Choose the variables that both have with --var."
            )
    found = [_runs_of_like_files(kind, dt, folder) for kind in kinds]
    runs = max(found, key=lambda some: sum(len(run.time) for run in some))
    for others in found:
        if others is runs:
            continue
        if len(others) == 1 and len(others[0].time) == 1 and len(runs[0].time) > 1 and not others[0].timed:
            for run in runs:
                run.constants += others[0].fields
            continue
        for run, other in itertools.zip_longest(runs, others):
            if not run or not other or not _same_times(run.time, other.time):
                raise InputError(
                    f"{(run or runs[0]).path} and {(other or others[0]).path} begin series with different frames. "
                    "Add the missing files, or choose the variables with --var."
                )
            run.fields += other.fields
            run.constants += other.constants
            run.parameters |= other.parameters
    return runs


def _folder(file: Contents) -> Path:
    """The folder of a file's run. One that is named after the file's variable, as in u/0001.npy, is passed over."""
    folder = Path(os.path.abspath(file.path)).parent
    return folder.parent if [each.variable.leaf for each in file.fields] == [folder.name] else folder


def assemble(files: Sequence[Contents], dt: float | None) -> list[Run]:
    """The trajectories of all the files, in order of split and of name. `dt` is the user's time per frame."""
    shared = Path(os.path.commonpath([_folder(file) for file in files])).parent
    paths = [file.path for file in files]
    split_of = dict(zip(paths, naming.own_splits(paths) or [], strict=False))

    def named_parameters(file: Contents) -> dict[str, float]:
        names = (*_folder(file).relative_to(shared).parts, naming.stem(file.path))
        return {key: value for name in names for key, value in naming.parameters(name).items()}

    def run_key(file: Contents) -> Hashable:
        known = [key for key in naming.PARAMETERS if key in file.parameters and not file.is_one_frame]
        stated = [(key, *file.parameters[key]) for key in known]
        return _folder(file), split_of.get(file.path), tuple(named_parameters(file).items()), tuple(stated)

    runs = []
    for members in _grouped(sorted(files, key=lambda file: naming.natural(str(file.path))), run_key):
        folder = _folder(members[0])
        found = _runs_of_folder(members, dt, folder.name)
        for run in found:
            if folder.parent != shared:
                inner = folder.relative_to(shared).parts[1:]
                run.name = "/".join(inner if len(found) == 1 else (*inner, run.name))
            run.parameters = {"name": run.name, **run.parameters, **named_parameters(members[0])}
            run.split = split_of.get(run.path)
        runs += found
    if len(runs) == 1:  # there is nothing to tell it from, and the same values should give the same store
        del runs[0].parameters["name"]
    return sorted(runs, key=lambda run: naming.split_rank(run.split))
