"""The streaming model as the engine and `hpc.load` see it."""

from typing import Any

import torch

from datastore import Store
from hpc.streaming.config import Config
from hpc.streaming.live import Stream
from hpc.streaming.predictor import Predictor


class Forecaster(Predictor):
    def __init__(self, recipe: Config, data: dict[str, Any]) -> None:
        super().__init__(recipe.model.model_dump())
        self.recipe, self.data, self.compute_dtype = recipe, data, torch.float32

    def bind(self, store: Store) -> None:
        self.recipe.grid(store)

    def stream(self, **settings: Any) -> Stream:
        """A live forecaster. `settings` are those of `evaluate`, such as adapter."""
        evaluate = self.recipe.evaluate
        return Stream(self, evaluate.parse(evaluate.model_dump() | settings, "stream").model_dump(), self.compute_dtype)
