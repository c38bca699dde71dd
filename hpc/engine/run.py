"""A run folder: its files, its checkpoints and the choice of its weights. It imports no torch."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from datastore import InputError
from datastore.common.atomic_io import file_digest, read_json, value_digest

FORMAT_VERSION = 1
_CHOICE = re.compile(r"(.+):(best|last|step-\d+)")


@dataclass
class State:
    """Everything besides tensors that a run needs in order to continue."""

    step: int = 0
    #: Steps whose update was applied, and how many of the latest were not.
    updates: int = 0
    skips: int = 0
    loss_scale: float = 65536.0
    #: The last step whose validation is complete.
    validated: int = 0
    best_step: int | None = None
    best_score: float | None = None
    seconds: float = 0.0


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.record_file = path / "config.yaml", path / "run.json"
        self.metrics, self.validation = path / "metrics.jsonl", path / "validation.jsonl"
        self.weights, self.evaluations = path / "weights.safetensors", path / "evaluations"
        self.checkpoints, self.lock = path / "checkpoints", path / ".lock"

    @cached_property
    def record(self) -> dict[str, Any]:
        """The store, the recipe and the length that the run was last started with."""
        if not self.record_file.is_file():
            raise InputError(f"{self.path} is not a run: it has no run.json")
        return _current(read_json(self.record_file), self.path)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def manifest(self, step: int) -> dict[str, Any]:
        return _current(read_json(self.checkpoint(step) / "manifest.json"), self.checkpoint(step))

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        try:
            manifest = read_json(self.checkpoint(step) / "manifest.json")
            if manifest.pop("digest") != seal(manifest)["digest"]:
                return "its manifest does not match its checksum"
            for name, digest in manifest["files"].items():
                if file_digest(self.checkpoint(step) / name) != digest:
                    return f"{name} does not match its checksum"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (InputError, KeyError, AttributeError, TypeError):
            return "its manifest is unreadable"
        return None

    def averaged(self, step: int) -> Path:
        """The file with a checkpoint's weights for use: the EMA, if the run keeps one."""
        name = "ema.safetensors" if "ema.safetensors" in self.manifest(step)["files"] else "model.safetensors"
        return self.checkpoint(step) / name

    def resolve(self, choice: str) -> int:
        """The step of an intact checkpoint, from `best`, `last` or `step-N`."""
        steps = self.steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet")
        step = int(choice.removeprefix("step-")) if choice.startswith("step-") else steps[0]
        if choice == "best":
            step = self.manifest(step)["state"]["best_step"] or step
        if step not in steps:
            raise InputError(f"{self.path} has no checkpoint at step {step}; it has {', '.join(map(str, steps[::-1]))}")
        if problem := self.damage(step):
            raise InputError(f"{self.checkpoint(step)} is damaged: {problem}")
        return step


def seal(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {"digest": value_digest(manifest)}


def _current(document: dict[str, Any], path: Path) -> dict[str, Any]:
    if document["eddyline_format"] > FORMAT_VERSION:
        raise InputError(f"{path} has run format {document['eddyline_format']}, which needs a newer Eddyline.")
    return document


def parse_reference(reference: str | Path) -> tuple[Run, str | None]:
    """RUN, RUN:best, RUN:last or RUN:step-N."""
    match = None if Path(reference).exists() else _CHOICE.fullmatch(str(reference))
    return (Run(Path(match[1])), match[2]) if match else (Run(Path(reference)), None)


def weights_file(reference: str | Path) -> Path:
    """The safetensors file that a reference to a run means. Such a file may also be named directly."""
    run, choice = parse_reference(reference)
    if run.path.is_file():
        return run.path
    if not run.record["steps"] or choice is None:  # an imported run has its weights and nothing else
        if not run.weights.exists():
            raise InputError(f"{run.path} has no weights yet: it has not reached its first checkpoint")
        return run.weights
    return run.averaged(run.resolve(choice))


def read_card(path: Path) -> dict[str, Any]:
    """What a weights file says of itself: its `recipe`, the `data` it was trained on, and its `step`."""
    try:
        with safe_open(path, "numpy") as file:
            return _current(json.loads(file.metadata()["eddyline"]), path)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not Eddyline's; `eddyline import` reads other checkpoints"
        ) from error


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of a .jsonl file, without a last line that a kill or a live writer left unfinished."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if b"\0" not in line]
