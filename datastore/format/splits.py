"""Ways to divide a store's frames into train, val and test."""

import json
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datastore.common.atomic_io import read_json
from datastore.common.errors import InputError
from datastore.format.metadata import Trajectory

Splits = dict[str, list[range]]
NAMES = ("train", "val", "test")
FRACTIONS = (0.7, 0.15, 0.15)
#: Each stratum adds a few spans to the store's metadata, which every command reads.
_MOST_STRATA = 500
_SMALLEST_STRATUM = 10


def starts(spans: Sequence[range], length: int, stride: int = 1) -> np.ndarray:
    """The sorted, distinct first frames of the windows that fit inside any one of `spans`."""
    fits = np.zeros(max((span.stop for span in spans), default=0), bool)
    for span in spans:
        fits[span.start : max(0, span.stop - length + 1) : stride] = True
    return np.flatnonzero(fits)


def covered(spans: Sequence[range], frames: int) -> np.ndarray:
    """Whether each of `frames` frames lies in any of `spans`."""
    inside = np.zeros(frames, bool)
    for span in spans:
        inside[span.start : span.stop] = True
    return inside


def parse_fractions(text: str) -> list[float]:
    """The shares of train, val and test in text such as "0.7,0.15,0.15"."""
    try:
        fractions = [float(part) for part in text.split(",")]
    except ValueError:
        fractions = []
    if len(fractions) != 3 or min(fractions) < 0 or not abs(sum(fractions) - 1) < 1e-6:
        raise InputError(f"--fractions {text}: give train,val,test that add up to 1, such as 0.7,0.15,0.15")
    return fractions


def by_time(trajectories: Sequence[range], fractions: Sequence[float] = FRACTIONS) -> Splits:
    """Cuts each trajectory into three consecutive parts that share no frame."""
    result: Splits = {name: [] for name in NAMES}
    for frames in trajectories:
        edges = [0, *(round(len(frames) * share) for share in np.cumsum(fractions))]
        for name, low, high in zip(NAMES, edges, edges[1:], strict=False):
            result[name].append(frames[low:high])
    return result


def stratified(items: int, labels: np.ndarray | None, fractions: Sequence[float] = FRACTIONS) -> Splits:
    """Gives each split its share of every class, or without labels of every short run of consecutive items.

    So items that are sorted in any way are held out evenly. The result is the same every time.
    """
    if labels is not None and len(np.unique(labels)) > 1:
        order = np.argsort(labels, kind="stable")
        edges = np.concatenate([[0], np.flatnonzero(np.diff(labels[order])) + 1, [items]])
        turns = np.zeros(len(edges) - 1, int)
    else:
        order = np.arange(items)
        edges = np.linspace(0, items, min(_MOST_STRATA, -(-items // _SMALLEST_STRATUM)) + 1).round().astype(int)
        turns = np.random.default_rng(0).integers(np.diff(edges))  # or a periodic order would always lose one phase
    # Rounding the running totals, rather than each stratum's share, keeps the sizes of the splits exact.
    held_share = fractions[1] + fractions[2]
    held = np.floor(edges * held_share + 0.5).clip(max=edges).astype(int)
    test = np.floor(held * fractions[2] / (held_share or 1) + 0.5).astype(int)
    sizes = np.diff([edges - held, held - test, test]).T.clip(min=0)
    assigned = np.empty(items, np.int8)
    for low, high, counts, turn in zip(edges, edges[1:], sizes, turns, strict=False):
        assigned[order[low:high]] = np.roll(np.repeat([0, 1, 2], counts)[: high - low], turn)
    changes = [np.flatnonzero(np.diff(assigned == number, prepend=False, append=False)) for number in range(3)]
    return {
        name: list(map(range, ends[::2].tolist(), ends[1::2].tolist()))
        for name, ends in zip(NAMES, changes, strict=True)
    }


def by_parameter(trajectories: Sequence[Trajectory], val: Sequence[str], test: Sequence[str]) -> Splits:
    """Holds out whole trajectories that match any `key=value[,value...]`. One that matches both goes to test."""
    held_out = {"val": matching(trajectories, val), "test": matching(trajectories, test)}
    result: Splits = {name: [] for name in NAMES}
    for index, entry in enumerate(trajectories):
        name = next((name for name in ("test", "val") if index in held_out[name]), "train")
        result[name].append(entry.frames)
    return result


def matching(trajectories: Sequence[Trajectory], conditions: Sequence[str]) -> set[int]:
    """The trajectories that match any condition. A value that matches none is an error."""
    described = [{"index": i, **entry.parameters} for i, entry in enumerate(trajectories)]
    chosen: set[int] = set()
    for condition in conditions:
        key, _, values = condition.partition("=")
        keys = sorted({name for entry in described for name in entry})
        if key not in keys:
            raise InputError(f"{condition!r}: write key=value, where the key is one of: {', '.join(keys) or 'none'}")
        for value in values.split(","):
            found = {index for index, entry in enumerate(described) if _equal(entry.get(key), value.strip())}
            if not found:
                known = ", ".join(dict.fromkeys(str(entry.get(key)) for entry in described))
                raise InputError(f"no trajectory has {key}={value}; the values are {known}")
            chosen |= found
    return chosen


def _equal(value: Any, text: str) -> bool:
    try:
        return value == (text if isinstance(value, str) else float(text))
    except ValueError:
        return False


def _brief(value: Any) -> str:
    """A value from a JSON file, short enough for a message however long or deep it is."""
    return reprlib.repr(value) if isinstance(value, list | dict | str) else json.dumps(value)


def from_flowrefiner(path: Path, time: np.ndarray, trajectories: Sequence[range]) -> Splits:
    """FlowRefiner's split file. Each window it lists becomes one span, so no other window is ever drawn."""
    document = read_json(path)

    def frame(entry: Any) -> int:
        if type(entry) is int:
            return entry
        if not isinstance(entry, float | str) or not np.isfinite(float(entry)):
            raise InputError(f"{path} lists {_brief(entry)}, which is neither a frame's number nor a time")
        nearest = int(np.abs(time - float(entry)).argmin())
        if abs(time[nearest] - float(entry)) > 1e-6 * max(1, abs(float(entry))):
            raise InputError(f"{path} lists the time {entry}, which the store does not have")
        return nearest

    def span(window: Any) -> range:
        if not isinstance(window, list):
            length = document["metadata"]["input_length"] + document["metadata"]["output_length"]
            return range(frame(window), frame(window) + length)
        frames = [frame(entry) for entry in window]
        if frames != list(range(frames[0], frames[-1] + 1)):
            raise InputError(f"{path} lists the window {_brief(window)}, whose frames are not consecutive in the store")
        return range(frames[0], frames[-1] + 1)

    try:
        result = {name: [span(window) for window in document["splits"].get(name, [])] for name in NAMES}
        if document.get("test_sequences"):
            result["test"] = [range(*sequence["frame_range"]) for sequence in document["test_sequences"]]
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is not a FlowRefiner split file ({type(error).__name__}: {error})") from error
    for spans in result.values():
        for frames in spans:
            if not any(frames.start in whole and frames.stop - 1 in whole for whole in trajectories):
                raise InputError(
                    f"{path} uses frames {frames.start}:{frames.stop}, which no trajectory of the store holds"
                )
    return result
