"""The parts of a method that every forecaster shares. This module imports no torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from datastore import Store
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.method import FrameForecast, Method
from hpc.forecasting.config import ForecastRecipe
from hpc.forecasting.evaluation import Rollouts
from hpc.forecasting.forecast import StoreForecast

if TYPE_CHECKING:
    from matplotlib.animation import Animation
    from matplotlib.figure import Figure

RecipeT = TypeVar("RecipeT", bound=ForecastRecipe)


class ForecastMethod(Method[RecipeT]):
    """A subclass gives `recipe`, `task` and `model`, and so gets `evaluate`, `report` and `forecast`."""

    def evaluator(self, recipe: RecipeT, store: Store, split: str) -> Evaluator:
        return Rollouts(recipe, store, split)

    def figures(self, rows: list[Row], details: Details) -> "Iterator[tuple[str, Figure | Animation]]":
        from hpc.forecasting.figures import figures

        return figures(rows, details)

    def forecast(self, recipe: RecipeT, store: Store, start: int | None, steps: int) -> FrameForecast:
        return StoreForecast(recipe, store, start, steps)
