"""Evaluation in mergeable parts.

Each item's sums go into a file of their own. So an interrupted evaluation continues, any number of ranks or array
tasks can share one, and the merged result is the serial one to the last digit.
"""

import math
import re
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from datastore import InputError, durable
from datastore.errors import Stopped
from datastore.progress import Progress
from hpc.engine.card import in_sample
from hpc.engine.run import FORMAT_VERSION
from hpc.engine.scoring import Items
from hpc.engine.stop import Stop
from hpc.trained import Trained


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a score that is not finite is recorded as null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
        self.items: Items = trained.method["evaluation"](recipe, self.store, split)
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
        digest = durable.value_digest([card["digest"], self.store.identity(), split, settings, version("eddyline")])
        words = [split, f"step{card['step']}", *(f"{key}={value}" for key, value in changed.items())]
        name = re.sub(r"[^\w=.-]+", "_", "-".join(words))[:100] + f"-{digest[:8]}"
        self.path = (out or trained.run.evaluations) / f"{name}.json"
        self._parts = self.path.with_suffix(".parts")

    def _file(self, item: int) -> Path:
        return self._parts / f"{self.items.names[item]}.json"

    def missing(self) -> list[int]:
        absent = [item for item in range(len(self.items.names)) if not self._file(item).exists()]
        return [] if self.path.exists() else absent

    def run(self, part: int, parts: int, load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        """Scores those of one part's items that are not yet done. `load` gives the model."""
        mine = [item for item in self.missing() if item % parts == part]
        model = load() if mine else None
        for done, item in enumerate(mine):
            progress.update(done, len(mine))
            if reason := stop.reason():
                finished = len(self.items.names) - len(self.missing())
                raise Stopped(f"stopped by {reason} with {finished} of {len(self.items.names)} items scored", finished)
            model.bind(self.store)
            durable.write_json(self._file(item), _finite(self.items.score(model, item)))
            progress.update(done + 1, len(mine))

    def merge(self) -> dict[str, Any] | None:
        """The whole result, which is written if it is new; or None while any item is missing."""
        if self.missing():
            return None
        if not self.path.exists():
            try:
                records = [durable.read_json(self._file(item)) for item in range(len(self.items.names))]
            except FileNotFoundError:  # another part merged first, and is clearing up
                return durable.read_json(self.path)
            rows, details = self.items.summarise(records)
            durable.write_json(self.path, _finite(self.header | {"rows": rows, "details": details}))
            shutil.rmtree(self._parts, ignore_errors=True)
        return durable.read_json(self.path)
