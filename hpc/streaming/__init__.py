"""Streaming forecasts of measured flow, after Track 2 of the NeurIPS 2026 RealPDE competition.

The modules that `exporter.MODULES` lists are copied into submissions, and so use only torch 2.2, numpy, relative
imports and Python 3.10.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import Store
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import Imported, Method
from hpc.streaming.config import Config

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hpc.streaming.model import Forecaster
    from hpc.streaming.task import StreamingTask


class StreamingMethod(Method[Config]):
    """The method's entry. Each part is imported when it is first asked for, since most need torch."""

    recipe = Config

    def task(self, recipe: Config, store: Store) -> "StreamingTask":
        from hpc.streaming.task import StreamingTask

        return StreamingTask(recipe, store)

    def model(self, recipe: Config, data: DataDescription, fitted: Json) -> "Forecaster":
        from hpc.streaming.data import Fitted
        from hpc.streaming.model import Forecaster

        return Forecaster(recipe, data, Fitted.model_validate(fitted))

    def evaluator(self, recipe: Config, store: Store, split: str) -> Evaluator:
        from hpc.streaming.replay import Replay

        return Replay(recipe, store, split)

    def figures(self, rows: list[Row], details: Details) -> "Iterator[tuple[str, Figure]]":
        from hpc.streaming.figures import figures

        return figures(rows, details)

    def import_checkpoint(self, checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
        from hpc.streaming.importer import read

        return read(checkpoint, store, stats)

    def export(self, recipe: Config, model: "Forecaster", folder: Path) -> Json:
        from hpc.streaming.exporter import export

        return export(recipe, model, folder)

    def score_files(self, predictions: Path, targets: Path, settings: Json) -> Json:
        from hpc.streaming.score_files import score_files

        return score_files(predictions, targets, settings)


METHOD = StreamingMethod()
