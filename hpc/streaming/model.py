"""The streaming model as the engine and `hpc.load` see it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from hpc.engine.metadata import DataDescription
from hpc.engine.model import Model
from hpc.streaming.adapters import Adaptation
from hpc.streaming.config import Config, Evaluate
from hpc.streaming.data import Fitted, interval_sigma, is_realpde, velocity_statistics
from hpc.streaming.live import Stream
from hpc.streaming.predictor import Architecture, Predictor

#: Speeds within this factor of each other are taken to be in the same units.
_SAME_UNITS = 3


class Forecaster(Model, Predictor):
    """A trained streaming network. `stream()` gives the object that forecasts with it."""

    fitted: Fitted

    def __init__(self, recipe: Config, data: DataDescription, fitted: Fitted) -> None:
        super().__init__(data, architecture=Architecture(**recipe.model.model_dump(), standardised=fitted.standardised))
        self.recipe, self.fitted = recipe, fitted

    def bind(self, store: Store) -> None:
        """Takes the scale of the intervals from the store, and the statistics too if its grid or time step is new."""
        self.recipe.grid(store)
        if store.meta.statistics is None:
            return
        self.fitted = self.fitted.model_copy(update={"sigma": interval_sigma(store)})
        pairs = ((self.data.spacing, store.spacing), (self.data.dt, store.dt))
        if any(old and new and not np.allclose(old, new, rtol=1e-3, atol=0) for old, new in pairs):
            self.statistics.copy_(statistics_for(store, self.statistics))

    def stream(self, **settings: Any) -> Stream:
        """A live forecaster. `settings` are those of `evaluate`, such as adapter, coverage and sigma."""
        evaluate = Evaluate.parse(self.recipe.evaluate.model_dump() | settings, "stream")
        return Stream(self, adaptation(evaluate, self.fitted.sigma), self.compute_dtype or torch.float32)


def statistics_for(store: Store, earlier: Tensor | None = None) -> Tensor:
    """A Predictor's `statistics` for a store, on the CPU: those of its training split, for input and target alike.

    On RealPDE's data, `earlier` ones in the same units stay, as the organisers' always do.
    """
    mean, std = velocity_statistics(store)
    own = torch.from_numpy(np.stack([mean, std, mean, std])).float()
    if earlier is not None and is_realpde(store) and 1 / _SAME_UNITS < earlier.cpu().norm() / own.norm() < _SAME_UNITS:
        return earlier.cpu()
    return own


def adaptation(evaluate: Evaluate, default_sigma: tuple[float, float]) -> Adaptation:
    """A stream's settings. `default_sigma` is for u and v, and holds unless `evaluate` gives a σ."""
    return Adaptation(
        adapter=evaluate.adapter,
        lr=evaluate.lr,
        blend=evaluate.blend,
        rescale=evaluate.rescale,
        sigma=default_sigma if evaluate.sigma is None else (evaluate.sigma, evaluate.sigma),
        coverage=evaluate.coverage,
    )
