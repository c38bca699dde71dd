"""The jobs that put trained weights to work."""

import re
from abc import abstractmethod
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, NonNegativeInt

from datastore import InputError
from datastore.common.errors import Stopped
from datastore.common.progress import Progress
from hpc.engine.config import Recipe
from hpc.engine.run import parse_reference
from hpc.engine.stop import Stop
from hpc.inference.results import EvaluationResult
from hpc.inference.trained import Trained, with_inference_settings
from hpc.methods import all_methods
from jobs import output
from jobs.launch import environment
from jobs.specs.base import (
    Job,
    Overrides,
    ParallelJob,
    Place,
    Result,
    ResultT,
    RunReference,
    Upstream,
)
from jobs.specs.stores import COMPUTED_AGAIN, StoreSummary, write_store

if TYPE_CHECKING:
    from hpc.engine.model import Model
    from hpc.inference.evaluation import Evaluation
    from hpc.inference.forecast import Forecasting
    from hpc.inference.sampling import Sampling


def _load(trained: Trained) -> "Model":
    import torch

    torch.set_num_threads(environment.threads())
    return trained.model(placement=environment.placement())


@cache
def _is_inference_setting(key: str) -> bool:
    """A bare `seed` is left to mean the seed of training, which a sweep puts in the run's name."""
    known = {name for entry in all_methods().values() for name in entry.recipe.dotted_keys()}
    return key.startswith(("evaluate.", "engine.")) or (key != "seed" and f"evaluate.{key}" in known)


class _WeightsJob(Job[ResultT]):
    """A job that runs a trained model."""

    positional = ("weights", "overrides")
    uses_gpu = resumable = True

    #: RUN, RUN:best, RUN:last, RUN:step-N or a weights file.
    weights: RunReference
    #: The recipe's `evaluate.*` keys, with or without that prefix, and engine.precision and engine.device.
    overrides: Overrides = Field(default={})

    def inputs(self) -> list[Path]:
        return [parse_reference(self.weights)[0].path]

    def takes_setting(self, key: str) -> bool:
        return _is_inference_setting(key)

    def _check(self, ranks: int, upstream: Upstream) -> None:
        if not upstream.makes(*self.inputs()):
            self._check_request()
        elif recipe := upstream.made.get(self.inputs()[0].resolve()):
            self._check_recipe(with_inference_settings(recipe.model_dump(), self.overrides))

    @abstractmethod
    def _check_request(self) -> None:
        """For weights that exist."""

    def _check_recipe(self, recipe: Recipe) -> None:
        """For weights that an earlier stage has yet to train."""


class Unfinished(Result):
    """One part is done, and others have yet to do the `missing` items."""

    path: Path
    complete: Literal[False] = False
    missing: int

    def text(self) -> str:
        return f"This part is done; {self.missing} items are left to other parts."


def _part(text: str) -> str:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("write I/N, with I from 0 to N - 1")
    return text


class DivisibleJob(_WeightsJob[ResultT | Unfinished], ParallelJob[ResultT | Unfinished]):
    """Independent items, which ranks and array tasks share without talking. The last to finish merges them."""

    #: Do only part I (from 0) of N, written I/N.
    part: Annotated[str, AfterValidator(_part)] | None = None

    @abstractmethod
    def _items(self) -> "Evaluation | Forecasting | Sampling":
        """Making them checks the request."""

    @abstractmethod
    def _whole(self, items: Any) -> ResultT | None:
        """The merged result, if no item is missing."""

    def merge(self, path: Path) -> ResultT | Unfinished:
        """The result at the `path` that a part has named, once all parts are done. It computes no item."""
        items = self._items()
        items.path = path
        return self._result(items)

    def _result(self, items: "Evaluation | Forecasting | Sampling") -> ResultT | Unfinished:
        return self._whole(items) or Unfinished(path=items.path, missing=len(items.queue.missing()))

    def _check_request(self) -> None:
        self._items()

    def _check_before_spawning(self) -> None:
        self._items()

    def _work(self, stop: Stop) -> ResultT | Unfinished:
        items, launcher = self._items(), environment.launcher()
        index, count = map(int, (self.part or "0/1").split("/"))
        with Progress("items", launcher.rank == 0) as progress:
            items.run(
                (index + count * launcher.rank, count * launcher.size), lambda: _load(items.trained), stop, progress
            )
        return self._result(items)

    def _combine(self, results: list[dict[str, Any]]) -> ResultT | Unfinished:
        return self.merge(Path(results[0]["path"]))

    def speaks(self, result: ResultT | Unfinished) -> bool:
        return not isinstance(result, Unfinished) or environment.launcher().size == 1


class Scores(Result, EvaluationResult):
    """A whole evaluation, and the file that holds it. It has `.rows` and `.to_pandas()`."""

    path: Path
    complete: Literal[True] = True

    def text(self) -> str:
        mark = ", IN-SAMPLE: the model trained on these frames" if self.in_sample else ""
        about = {"step": self.step, "split": f"{self.split} ({self.split_origin}){mark}", "items": self.items}
        return f"{output.table(output.score_rows(self.rows))}\n\n{output.fields(about | {'saved': self.path})}"


class EvaluateJob(DivisibleJob[Scores]):
    """Scores weights beside their baselines, on a split of a store: by default the test split of their own.

    EvaluateJob(weights="runs/a", overrides={"rounds": 20})
    """

    command = "evaluate"

    store: Place | None = None
    split: str | None = None
    #: The folder for the result, if not the run's `evaluations`.
    out: Place | None = None
    allow_mismatch: bool = False

    def inputs(self) -> list[Path]:
        return [*super().inputs(), self.store] if self.store else super().inputs()

    def _items(self) -> "Evaluation":
        from hpc.inference.evaluation import Evaluation

        return Evaluation(self.weights, self.store, self.split, self.overrides, self.allow_mismatch, self.out)

    def _check_recipe(self, recipe: Recipe) -> None:
        recipe.check_files()

    def _whole(self, items: "Evaluation") -> Scores | None:
        result = items.merge()
        return Scores(**dict(result), path=items.path) if result else None


class Samples(Result):
    """Where the samples are. The other fields are the settings that they depend on."""

    model_config = ConfigDict(extra="allow")

    path: Path
    complete: Literal[True] = True
    samples: int


class SampleJob(DivisibleJob[Samples]):
    """Draws samples into a store, or into a picture if `out` ends in .png."""

    command, output_field = "sample", "out"

    out: Place
    count: int = Field(64, ge=1, le=10_000_000)
    overwrite: bool = False

    def _items(self) -> "Sampling":
        from hpc.inference.sampling import Sampling

        return Sampling(self.weights, self.count, self.out, self.overrides, self.overwrite)

    def _whole(self, items: "Sampling") -> Samples | None:
        described = items.merge()
        return Samples(path=self.out, **described.model_dump()) if described else None


class ForecastJob(DivisibleJob[StoreSummary]):
    """Forecasts `steps` frames into a new store, from frame `start` of a store or from its end.

    With `overrides={"members": 8}`, each member of an ensemble is one trajectory of that store.
    """

    command, output_field = "forecast", "out"

    steps: int = Field(ge=1, le=1_000_000)
    out: Place
    store: Place | None = None
    start: NonNegativeInt | None = None
    allow_mismatch: bool = False
    overwrite: bool = False

    def inputs(self) -> list[Path]:
        run = parse_reference(self.weights)[0]
        own = run.record.store if not self.store and run.exists() else None
        return [run.path, *map(Path, filter(None, [self.store, own]))]

    def _items(self) -> "Forecasting":
        from hpc.inference.forecast import Forecasting

        trained = Trained(self.weights, self.overrides)
        source = trained.store(self.store, self.allow_mismatch)
        return Forecasting(trained, source, start=self.start, steps=self.steps, out=self.out, overwrite=self.overwrite)

    def _whole(self, items: "Forecasting") -> StoreSummary | None:
        store = items.merge()
        return None if store is None else StoreSummary.of(store)

    def _work(self, stop: Stop) -> StoreSummary | Unfinished:
        items = self._items()
        if items.members > 1 or self.part or environment.launcher().size > 1:
            return super()._work(stop)
        return write_store(items.single(lambda: _load(items.trained)), self.out, stop, overwrite=self.overwrite)

    def _combine(self, results: list[dict[str, Any]]) -> StoreSummary | Unfinished:
        return self.merge(self.out)

    def _advice(self, stopped: Stopped) -> str:
        return COMPUTED_AGAIN


class FileScores(Result):
    """Each score by its name."""

    model_config = ConfigDict(extra="allow")


class ScoreJob(Job[FileScores]):
    """Gives RealPDE's official scores of any forecast: .npz files of (window, time, y, x, channel)."""

    command, positional = "score", ("predictions", "targets", "overrides")

    predictions: Place
    targets: Place
    overrides: Overrides = Field(default={})

    def inputs(self) -> list[Path]:
        return [self.predictions, self.targets]

    def _work(self, stop: Stop) -> FileScores:
        for entry in all_methods().values():
            if scores := entry.score_files(self.predictions, self.targets, self.overrides):
                return FileScores(**scores)
        raise InputError("no method defines scores for these files")
