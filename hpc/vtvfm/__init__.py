"""VTV-FM (Jiang et al., NeurIPS 2026): second-order flow matching. † marks this project's own reading or choice."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from datastore import Store
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import BlockSampler, Method
from hpc.engine.method import FrameForecast as FrameForecast
from hpc.engine.method import Imported as Imported
from hpc.vtvfm.config import Config

if TYPE_CHECKING:
    from hpc.engine.model import Model
    from hpc.engine.task import Task


class VtvfmMethod(Method[Config]):
    """The method's entry. Each part is imported when it is first asked for, since most need torch."""

    recipe = Config

    def task(self, recipe: Config, store: Store) -> "Task[Config, Any]":
        from hpc.vtvfm.task import GeneratorTask

        return GeneratorTask(recipe, store)

    def model(self, recipe: Config, data: DataDescription, fitted: Json) -> "Model":
        from hpc.vtvfm.model import Generator

        return Generator(recipe, data)

    def evaluator(self, recipe: Config, store: Store, split: str) -> Evaluator:
        from hpc.vtvfm.evaluation import choose

        return choose(recipe, store, split)

    def figures(self, rows: list[Row], details: Details) -> Iterator[tuple[str, Any]]:
        from hpc.vtvfm.figures import figures

        return figures(details)

    def sampler(self, recipe: Config, data: DataDescription, count: int) -> BlockSampler:
        from hpc.vtvfm.drawing import Drawer

        return Drawer(recipe, data, count)

    def pictures(self, recipe: Config, samples: np.ndarray, comment: str) -> dict[str, bytes]:
        from hpc.vtvfm.figures import pictures

        return pictures(samples, comment)


METHOD = VtvfmMethod()
