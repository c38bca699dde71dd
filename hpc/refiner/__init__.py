"""The refiner: FlowRefiner (Dai et al., arXiv 2604.17149), a forecaster of 3D turbulence, and its extensions."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import Store
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import BlockSampler as BlockSampler
from hpc.engine.method import FrameForecast, Imported, Method
from hpc.refiner.config import Config

if TYPE_CHECKING:
    from hpc.engine.model import Model
    from hpc.engine.task import Task


class RefinerMethod(Method[Config]):
    """The method's entry. Each part is imported when it is first asked for, since most need torch."""

    recipe = Config

    def task(self, recipe: Config, store: Store) -> "Task[Config, Any]":
        from hpc.refiner.task import RefinerTask

        return RefinerTask(recipe, store)

    def model(self, recipe: Config, data: DataDescription, fitted: Json) -> "Model":
        from hpc.refiner.model import Fitted, Refiner

        return Refiner(recipe, data, Fitted.model_validate(fitted))

    def evaluator(self, recipe: Config, store: Store, split: str) -> Evaluator:
        from hpc.refiner.evaluation import Rollouts

        return Rollouts(recipe, store, split)

    def figures(self, rows: list[Row], details: Details) -> Iterator[tuple[str, Any]]:
        from hpc.refiner.figures import figures

        return figures(rows, details)

    def forecast(self, recipe: Config, store: Store, start: int | None, steps: int) -> FrameForecast:
        from hpc.refiner.forecast import Forecast

        return Forecast(recipe, store, start, steps)

    def import_checkpoint(self, checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
        from hpc.refiner.importer import read

        return read(checkpoint, store, stats)


METHOD = RefinerMethod()
