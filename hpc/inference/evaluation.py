"""Evaluation in parts. Each item's sums are merged in a fixed order, so any sharing gives the serial result."""

import json
import math
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common import atomic_io
from datastore.common.progress import Progress
from datastore.common.version import VERSION
from hpc.engine import identity
from hpc.engine.config import Recipe
from hpc.engine.evaluator import Row
from hpc.engine.metadata import Json
from hpc.engine.stop import Stop
from hpc.inference.results import EvaluationResult, details_file, read_result
from hpc.inference.trained import Trained
from hpc.inference.work_queue import WorkQueue

_LONGEST_NAME = 100


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a score that is not finite is recorded as null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _settings(recipe: Recipe) -> dict[str, Any]:
    return recipe.evaluate.model_dump(mode="json") | {"precision": recipe.engine.precision}


class Evaluation:
    """The scoring of some weights on a split of a store. Making one checks the request, and needs no torch."""

    def __init__(
        self,
        reference: str,
        store: Path | None = None,
        split: str | None = None,
        overrides: Json | None = None,
        allow_mismatch: bool = False,
        out: Path | None = None,
    ) -> None:
        self.trained = trained = Trained(reference, overrides)
        if out is None and trained.run.path.is_file():
            raise InputError(f"{reference} is a weights file, which has no folder for results. Pass --out.")
        self.store = trained.store(store, allow_mismatch)
        trained.recipe.check_files()
        self.split = split or trained.recipe.default_split(self.store)
        self.evaluator = trained.method.evaluator(trained.recipe, self.store, self.split)
        self._folder = out or trained.run.evaluations
        self._settings, recorded = _settings(trained.recipe), _settings(trained.recorded)
        self._changed = {key: value for key, value in self._settings.items() if value != recorded[key]}

    @cached_property
    def _conditions(self) -> list[Any]:
        """Everything that the scores depend on, besides the weights."""
        conditions: list[Any] = [self.store.identity().digest(), self.split, self._settings]
        if self.evaluator.timed:
            from hpc.engine.devices import choose_device

            conditions.append(choose_device(self.trained.recipe.engine.device).type)
        return conditions

    @cached_property
    def path(self) -> Path:
        """The result's file. To merge on another machine than the parts ran on, set this to the path that they gave."""
        metadata = self.trained.metadata
        digest = atomic_io.value_digest([metadata.digest, self.trained.choice, self._conditions, VERSION])
        words = [self.split, f"step{metadata.step}", *(f"{key}={value}" for key, value in self._changed.items())]
        name = re.sub(r"[^\w=.-]+", "_", "-".join(words))[:_LONGEST_NAME]
        return self._folder / f"{name}-{digest[:8]}.json"

    @cached_property
    def queue(self) -> WorkQueue:
        """The items, and which of them are done."""
        return WorkQueue(self.path.with_suffix(".parts"), self.evaluator.names, ".json", self.evaluator.costs)

    def run(self, part: tuple[int, int], load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        """Scores what is left of part i of n, given as (i, n). `load` gives the model, if one is needed."""

        def score(model: Any, item: int, file: Path) -> None:
            model.bind(self.store)
            file.write_text(json.dumps(_finite(self.evaluator.score(model, item))))

        if self.path.exists():
            self._refresh()
        else:
            self._header  # noqa: B018 (it is made now, since training may prune the weights' file meanwhile)
            self.queue.run(part, load, score, stop, progress)

    def _refresh(self) -> None:
        """The same weights may stand for another experiment by now, as when their run went on with no new best."""
        stored = read_result(self.path)
        if stored.experiment != self._header.experiment:
            self._write(stored.rows)

    def _write(self, rows: list[Row]) -> None:
        atomic_io.write_json(self.path, _finite(self._header.model_copy(update={"rows": rows}).model_dump()))

    def merge(self) -> EvaluationResult | None:
        """The whole result, which is written if it is new; or None while any item is missing."""
        if not self.path.exists():
            try:
                if self.queue.missing():
                    return None
                sums = list(map(atomic_io.read_json, self.queue.files))
            except FileNotFoundError:  # another part merged first, and is clearing up
                return read_result(self.path)
            rows, details = self.evaluator.summarise(sums)
            atomic_io.write_json(details_file(self.path), _finite(details))
            self._write(rows)
            self.queue.clear()
        return read_result(self.path)

    @cached_property
    def _header(self) -> EvaluationResult:
        trained, store = self.trained, self.store
        weights = identity.weights_experiment(trained.file, trained.choice)
        return EvaluationResult(
            method=trained.recipe.method,
            run=str(trained.run.path.resolve()),
            step=trained.metadata.step,
            choice=trained.choice,
            seed=trained.recipe.seed,
            store=str(store.path.resolve()),
            source=store.meta.provenance.format,
            split=self.split,
            split_origin=store.meta.split_origin,
            in_sample=identity.in_sample(trained.file, store, self.split, self.evaluator.frames),
            settings=self._settings,
            changed=self._changed,
            items=len(self.evaluator.names),
            notes=[*self.evaluator.notes, *trained.store_notes(store)],
            weights=trained.metadata.digest,
            experiment=atomic_io.value_digest([weights, *self._conditions]),
        )
