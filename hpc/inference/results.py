"""An evaluation's result as it is stored. This module imports no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from datastore import InputError
from datastore.common.atomic_io import read_json, value_digest
from hpc.engine import identity
from hpc.engine.evaluator import Details, Row
from hpc.engine.metadata import Versioned
from hpc.engine.run import Run

if TYPE_CHECKING:
    import pandas


class EvaluationResult(Versioned):
    """The scores of one set of weights on one split. In a notebook it shows as a table."""

    method: str
    run: str
    #: Of the weights, and how they were chosen: best, last, step-N, or None for the run's weights.safetensors.
    step: int
    choice: str | None
    seed: int
    #: The store's path and the format that it was converted from.
    store: str
    source: str
    split: str
    split_origin: str
    #: Whether the weights were trained on any of the scored frames.
    in_sample: bool
    #: Every setting, and those that differ from the recipe's.
    settings: dict[str, Any]
    changed: dict[str, Any]
    items: int
    notes: list[str]
    rows: list[Row] = Field(default=[])
    #: The digest of the weights. A copy of a run has the same, and counts once.
    weights: str = ""
    #: Equal for results that differ only in the seeds of training, and so may be averaged; for no others.
    experiment: str = ""

    def to_pandas(self) -> "pandas.DataFrame":
        """One row per row, with the labels and then the scores as columns."""
        import pandas

        return pandas.DataFrame([row.labels | row.values for row in self.rows])

    def _repr_html_(self) -> str:
        table = self.to_pandas()
        mark = "<p>In-sample: the model was trained on these frames.</p>" if self.in_sample else ""
        return table[[name for name in table.columns if "." not in name]].to_html(index=False) + mark


def read_result(path: Path) -> EvaluationResult:
    """The result in a file. Version 1 recorded no identities, so they are made from what it and its run do say."""
    try:
        result = EvaluationResult.from_json(read_json(path), path)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not the result of an evaluation") from error
    if result.experiment:
        return result
    run = next((run for run in (Run(path.parent.parent), Run(Path(result.run))) if run.exists()), None)
    trained = identity.experiment(run.record) if run and run.record.steps else result.run
    scored = [result.store, result.split, result.split_origin, result.settings, result.choice]
    weights = value_digest([result.seed, result.step, [row.values for row in result.rows]])
    return result.model_copy(update={"experiment": value_digest([trained, *scored]), "weights": weights})


def details_file(result: Path) -> Path:
    """What the figures need is kept apart, so that a thousand results can be gathered quickly."""
    return result.parent / "details" / result.name


def read_details(result: Path) -> Details:
    """What `Method.figures` takes, for the result in a file."""
    return read_json(details_file(result))
