"""Evaluation in parts. Each item's sums are merged in a fixed order, so any sharing gives the serial result."""

import json
import math
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common import atomic_io
from datastore.common.progress import Progress
from hpc.engine.card import in_sample
from hpc.engine.evaluator import Evaluator
from hpc.engine.run import FORMAT_VERSION
from hpc.engine.stop import Stop
from hpc.inference.trained import Trained
from hpc.inference.work_queue import WorkQueue


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a score that is not finite is recorded as null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def details_file(result: Path) -> Path:
    """What the figures need is kept apart, so that a thousand results can be gathered quickly."""
    return result.parent / "details" / result.name


class Evaluation:
    def __init__(
        self,
        reference: str,
        store: Path | None = None,
        split: str | None = None,
        overrides: dict[str, Any] | None = None,
        allow_mismatch: bool = False,
        out: Path | None = None,
    ) -> None:
        self.trained = trained = Trained(reference, overrides)
        if out is None and trained.run.path.is_file():
            raise InputError(f"{reference} is a weights file, which has no folder for results. Pass --out.")
        self.store = trained.store(store, allow_mismatch)
        recipe, card = trained.recipe, trained.card
        recipe.check_files()
        split = split or recipe.default_split(self.store)
        self.items: Evaluator = trained.method["evaluation"](recipe, self.store, split)
        settings = recipe.evaluate.model_dump() | {"precision": recipe.engine.precision}
        defaults = card["recipe"]["evaluate"] | {"precision": card["recipe"]["engine"]["precision"]}
        changed = {key: value for key, value in settings.items() if value != defaults.get(key, value)}
        self.header = {
            "eddyline_format": FORMAT_VERSION,
            "method": recipe.method,
            "run": str(trained.run.path.resolve()),
            "step": card["step"],
            "choice": trained.choice,
            "seed": recipe.seed,
            "store": str(self.store.path.resolve()),
            "source": self.store.attrs["provenance"]["format"],
            "split": split,
            "split_origin": self.store.attrs["split_origin"],
            "in_sample": in_sample(card["seen"], self.store, split, self.items.frames),
            "settings": settings,
            "changed": changed,
            "items": len(self.items.names),
            "notes": self.items.notes,
        }
        digest = atomic_io.value_digest(
            [card["digest"], self.store.version_1_identity(), split, settings, version("eddyline")]
        )
        words = [split, f"step{card['step']}", *(f"{key}={value}" for key, value in changed.items())]
        name = re.sub(r"[^\w=.-]+", "_", "-".join(words))[:100] + f"-{digest[:8]}"
        self.path = (out or trained.run.evaluations) / f"{name}.json"
        self.parts = WorkQueue(self.path.with_suffix(".parts"), self.items.names, ".json", self.items.costs)

    def run(self, part: tuple[int, int], load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        def score(model: Any, item: int, file: Path) -> None:
            model.bind(self.store)
            file.write_text(json.dumps(_finite(self.items.score(model, item))))

        if not self.path.exists():
            self.parts.run(part, load, score, stop, progress)

    def merge(self) -> dict[str, Any] | None:
        """The whole result, which is written if it is new; or None while any item is missing."""
        if not self.path.exists():
            try:
                if self.parts.missing():
                    return None
                records = list(map(atomic_io.read_json, self.parts.files))
            except FileNotFoundError:  # another part merged first, and is clearing up
                return atomic_io.read_json(self.path)
            rows, details = self.items.summarise(records)
            atomic_io.write_json(details_file(self.path), _finite(details))
            atomic_io.write_json(self.path, _finite(self.header | {"rows": rows}))
            self.parts.clear()
        return atomic_io.read_json(self.path)
