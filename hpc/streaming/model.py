"""The streaming model as the engine and `hpc.load` see it."""

from typing import Any

import torch

from datastore import Store
from hpc.engine.metadata import DataDescription
from hpc.engine.model import Model
from hpc.streaming.config import Config
from hpc.streaming.live import Stream
from hpc.streaming.predictor import Predictor


class Forecaster(Model, Predictor):
    def __init__(self, recipe: Config, data: DataDescription) -> None:
        super().__init__(data, spec=recipe.model.model_dump())
        self.recipe = recipe

    def bind(self, store: Store) -> None:
        self.recipe.grid(store)

    def stream(self, **settings: Any) -> Stream:
        """A live forecaster. `settings` are those of `evaluate`, such as adapter."""
        evaluate = self.recipe.evaluate
        chosen = evaluate.parse(evaluate.model_dump() | settings, "stream")
        return Stream(self, chosen.model_dump(), self.compute_dtype or torch.float32)
