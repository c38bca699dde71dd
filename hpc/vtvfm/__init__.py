"""VTV-FM (Jiang et al., NeurIPS 2026): second-order flow matching. † marks this project's own reading or choice."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from datastore import Store
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import Method
from hpc.vtvfm.config import Config
from hpc.vtvfm.sampling import Sampler

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hpc.vtvfm.model import Generator
    from hpc.vtvfm.task import GeneratorTask


class VTVFMMethod(Method[Config]):
    """The method's entry. Each part is imported when it is first asked for, since most need torch."""

    recipe = Config

    def task(self, recipe: Config, store: Store) -> "GeneratorTask":
        from hpc.vtvfm.task import GeneratorTask

        return GeneratorTask(recipe, store)

    def model(self, recipe: Config, data: DataDescription, fitted: Json) -> "Generator":
        from hpc.vtvfm.model import Generator

        return Generator(recipe, data)

    def evaluator(self, recipe: Config, store: Store, split: str) -> Evaluator:
        from hpc.vtvfm.evaluation import DistanceEvaluator
        from hpc.vtvfm.fid import FrechetEvaluator

        return (FrechetEvaluator if recipe.evaluate.fid_network else DistanceEvaluator)(recipe, store, split)

    def figures(self, rows: list[Row], details: Details) -> "Iterator[tuple[str, Figure]]":
        from hpc.vtvfm.figures import figures

        return figures(details)

    def sampler(self, recipe: Config, data: DataDescription, count: int) -> Sampler:
        return Sampler(recipe, data, count)

    def pictures(self, recipe: Config, samples: np.ndarray, comment: str) -> dict[str, bytes]:
        from hpc.vtvfm.figures import pictures

        return pictures(samples, comment)


METHOD = VTVFMMethod()
