"""What the names of files and folders say: order, times, parameters and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from datastore.format.splits import NAMES, Splits

#: The name of an array whose file's name holds nothing but numbers.
UNNAMED = "field"
_DIGITS = re.compile(r"(\d+)")
#: A minus sign counts only where it cannot be a hyphen between words.
_NUMBER = r"(?:(?<![A-Za-z\d])-)?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2}(?!\d))?"
#: Parameters that people write into names without an equals sign. The rarer need their capital: `fr12` is a frame.
_COMMON = ("re_tau", "retau", "re", "ra", "pr", "mach", "aoa", "nu")
_RARER = ("Ma", "Pm", "Fr", "Ro", "Ri", "Sc", "Pe", "We")
PARAMETERS = (*_COMMON, *map(str.lower, _RARER))
_BARE_KEY = rf"({'|'.join(_COMMON)}|(?-i:{'|'.join(_RARER)}))[_=]?"
_KEY_WITH_SIGN = r"(?!(?:t|time|i|it|iter|iteration|n|step|timestep|cycle|frame|index|snap|snapshot)=)([a-z]+)="
_PARAMETER = re.compile(rf"(?<![a-z])(?:{_BARE_KEY}|{_KEY_WITH_SIGN})({_NUMBER})", re.IGNORECASE)
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


def natural(text: str) -> list[str]:
    """A key that sorts `frame9` before `frame10`."""
    return [part.zfill(20) if part.isdigit() else part for part in _DIGITS.split(text)]


def stem(path: Path) -> str:
    """A file's name without its ending. `0.040` has none."""
    return path.name if path.suffix[1:].isdigit() else path.stem


def parameters(name: str) -> dict[str, float]:
    """The parameters in a name such as `Re100_aoa=-5`, by their keys in lower case."""
    found = {(known or other).lower(): float(value) for known, other, value in _PARAMETER.findall(name)}
    return {key: int(value) if value.is_integer() else value for key, value in found.items()}


def parameter_key(name: str) -> str:
    """The key for a parameter that a file names. `Re` is `re`, as it is when a folder names it."""
    return name.lower() if name.lower() in PARAMETERS else name


def without_parameters(name: str) -> str:
    return _PARAMETER.sub("", name)


def pattern(name: str) -> str:
    """A name with # for each of its numbers."""
    return re.sub(_NUMBER, "#", name)


def has_number(path: Path) -> bool:
    """Whether a file's name holds a number that is no parameter's."""
    return bool(_DIGITS.search(without_parameters(stem(path))))


def variable_name(path: Path) -> str:
    """The name of an array that has only its file's: `T` for `T_0.040.npy`."""
    words = re.sub(rf"(?:(?<=[_.-])t=?)?{_NUMBER}", "", without_parameters(stem(path)))
    return "_".join(word for word in re.split(r"[\W_]+", words) if word and not split_in(word)) or UNNAMED


def series(paths: Sequence[Path]) -> list[dict[Path, float]]:
    """Groups files whose names differ only in a frame's number, and gives each file's number, in rising order."""
    alike: dict[str, dict[Path, list[float]]] = defaultdict(dict)
    for path in paths:
        name = without_parameters(stem(path))
        alike[pattern(name)][path] = [float(number) for number in re.findall(_NUMBER, name)] or [0.0]
    found = []
    for numbers in alike.values():
        columns = list(zip(*numbers.values(), strict=True))
        varying = [place for place, column in enumerate(columns) if len(set(column)) > 1] or [len(columns) - 1]
        runs: dict[tuple[float, ...], list[Path]] = defaultdict(list)
        for path, values in numbers.items():
            runs[tuple(values[place] for place in varying[:-1])].append(path)
        # In `snap_0010_t0.5` both numbers count frames; in `run2_0010` the first tells runs apart.
        groups = [list(numbers)] if len(runs) == len(numbers) else list(runs.values())
        for group in groups:
            group.sort(key=numbers.__getitem__)
            last = [numbers[path][varying[-1]] for path in group]
            place = varying[-1] if last == sorted(last) else varying[0]  # in `snap_0010_E0.5` the last is no count
            found.append({path: numbers[path][place] for path in group})
    return found


def split_in(name: str) -> str | None:
    """The split that a name such as `valid` or `ns_test` holds as a word, if it holds exactly one."""
    named = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def own_splits(paths: Sequence[Path]) -> list[str] | None:
    """Each file's split, by its name or else by its nearest folder's. None unless the names tell splits apart."""
    locations = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath(locations)
    found = [next(filter(None, map(split_in, reversed(path.relative_to(shared).parts))), None) for path in locations]
    named = [split or "train" for split in found]
    return named if len(set(named)) > 1 else None


def as_splits(names: Sequence[str], spans: Sequence[range]) -> Splits:
    """The spans, each under its split's name."""
    return {split: [span for name, span in zip(names, spans, strict=True) if name == split] for split in NAMES}


def split_rank(split: str | None) -> int:
    """A key that sorts train before val and test."""
    return NAMES.index(split or "train")
