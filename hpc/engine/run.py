"""A run folder: its files, its checkpoints and the choice of its weights. It imports no torch."""

import json
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from datastore import InputError
from datastore.common.atomic_io import file_digest, read_json, value_digest, write_json
from datastore.format.metadata import Record, StoreIdentity
from hpc.engine.metadata import FORMAT_VERSION, Json, Versioned

_CHOICE = re.compile(r"(.+):(best|last|step-\d+)")


@dataclass
class State:
    """Everything besides tensors that a run needs in order to continue."""

    step: int = 0
    #: Steps whose update was applied, and how many of the latest were not.
    updates: int = 0
    skips: int = 0
    #: What an fp16 loss is multiplied by, to keep its gradients from vanishing.
    loss_scale: float = 65536.0
    #: The last step whose validation is complete.
    validated: int = 0
    best_step: int | None = None
    best_score: float | None = None
    #: A digest of how `best_score` was measured. Scores that were measured differently cannot be compared.
    criterion: str | None = None
    seconds: float = 0.0


class Manifest(Versioned):
    """A checkpoint's manifest.json."""

    state: State
    #: The digest of each file of tensors, and of the rest of the manifest.
    files: dict[str, str]
    digest: str


class Parent(Record):
    """The weights that a run started from."""

    digest: str
    #: What they are the result of, whatever their seed; see `hpc.engine.identity`.
    experiment: str
    step: int


class RunRecord(Versioned):
    """run.json: what the run was last started with."""

    recipe: Json
    #: The store's path and identity. Imported weights may have neither, and version 1's identity has other fields.
    store: str | None
    identity: StoreIdentity | Json | None = Field(None, union_mode="left_to_right")
    #: A digest of the store's metadata. While that is the same so is the identity, which may be slow to find.
    store_metadata: str | None = None
    #: What --init named, and what that was at the time. Version 1 has only the name.
    init: str | None = None
    parent: Parent | None = None
    #: A digest of the recipe, data and parent as the run first recorded them, which a later release may word anew.
    definition: str | None = None
    #: The run's length; 0 for imported weights.
    steps: int


class Run:
    """The folder of one training run. It need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.record_file = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.validation = path / "validation.jsonl"
        self.log = path / "train.log"
        self.weights = path / "weights.safetensors"
        #: Imported weights may come with an EMA, which only --init uses.
        self.imported_ema = path / "ema.safetensors"
        self.checkpoints = path / "checkpoints"
        self.evaluations = path / "evaluations"
        self.previews = path / "previews"
        self.cache = path / "cache"
        self.tensorboard = path / "tensorboard"
        self.lock = path / ".lock"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def record(self) -> RunRecord:
        """The contents of run.json. Raises InputError if the folder is not a run of Eddyline's."""
        if not self.record_file.is_file():
            raise InputError(f"{self.path} is not a run: it has no run.json")
        try:
            return RunRecord.from_json(json.loads(self.record_file.read_bytes()), self.record_file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is not a run: its run.json is damaged, or is another tool's") from error

    def exists(self) -> bool:
        """Whether the folder is a run that this version of Eddyline can open."""
        try:
            return bool(self.record)
        except InputError:
            return False

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def checkpoint(self, step: int) -> Path:
        """The folder of a step's checkpoint."""
        return self.checkpoints / f"step-{step}"

    def manifest(self, step: int) -> Manifest:
        """Raises InputError if it cannot be read."""
        path = self.checkpoint(step) / "manifest.json"
        try:
            return Manifest.from_json(read_json(path), path)
        except (ValueError, FileNotFoundError) as error:
            raise InputError(f"{path} is missing or damaged") from error

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        try:
            document = read_json(self.checkpoint(step) / "manifest.json")
            if document.pop("digest") != value_digest(document):
                return "its manifest does not match its checksum"
            for name, digest in document["files"].items():
                if file_digest(self.checkpoint(step) / name) != digest:
                    return f"{name} does not match its checksum"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (InputError, KeyError, AttributeError, TypeError):
            return "its manifest is unreadable"
        return None

    def averaged(self, step: int) -> Path:
        """The file with a checkpoint's weights for use: the EMA, if the run keeps one."""
        name = "ema.safetensors" if "ema.safetensors" in self.manifest(step).files else "model.safetensors"
        return self.checkpoint(step) / name

    def resolve(self, choice: str) -> int:
        """The step of an intact checkpoint, from `best`, `last` or `step-N`."""
        steps = self.steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet")
        step = int(choice.removeprefix("step-")) if choice.startswith("step-") else steps[0]
        if choice == "best":
            step = self.manifest(step).state.best_step or step
        if step not in steps:
            raise InputError(f"{self.path} has no checkpoint at step {step}; it has {', '.join(map(str, steps[::-1]))}")
        if problem := self.damage(step):
            raise InputError(f"{self.checkpoint(step)} is damaged: {problem}")
        return step


def write_manifest(folder: Path, state: State, files: dict[str, str]) -> None:
    """Writes a checkpoint's manifest, with a digest of itself."""
    document = {"eddyline_format": FORMAT_VERSION, "state": asdict(state), "files": files}
    write_json(folder / "manifest.json", document | {"digest": value_digest(document)})


def parse_reference(reference: str | Path) -> tuple[Run, str | None]:
    """The run and the choice of checkpoint in RUN, RUN:best, RUN:last or RUN:step-N."""
    match = None if Path(reference).exists() else _CHOICE.fullmatch(str(reference))
    return (Run(Path(match[1])), match[2]) if match else (Run(Path(reference)), None)


def weights_file(reference: str | Path) -> Path:
    """The safetensors file that a reference to a run means. Such a file may also be named directly."""
    run, choice = parse_reference(reference)
    if run.path.is_file():
        return run.path
    if not run.record.steps or choice is None:  # an imported run has its weights and nothing else
        if not run.weights.exists():
            raise InputError(f"{run.path} has no weights yet: it has not reached its first checkpoint")
        return run.weights
    return run.averaged(run.resolve(choice))


def run_holding(weights: Path) -> Run | None:
    """The run folder that a weights file lies in, as its weights.safetensors or in one of its checkpoints."""
    folder = weights.absolute().parent
    if folder.parent.name == "checkpoints":
        folder = folder.parent.parent
    run = Run(folder)
    return run if run.record_file.exists() else None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of a .jsonl file, without a last line that a kill or a live writer left unfinished."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if b"\0" not in line]
