"""A forecast of any length as the source of a store, computed a round at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.convert.source import Layout
from hpc.engine.randomness import generator
from hpc.refiner.config import Config


@dataclasses.dataclass
class Forecast:
    recipe: Config
    store: Store
    #: The first frame to forecast; by default the one after the store's last.
    start: int | None
    steps: int

    def __post_init__(self) -> None:
        history, store = self.recipe.model.history, self.store
        stop = len(store) if self.start is None else self.start
        self._past = range(stop - history, stop)
        if not any(stop - history in frames and stop - 1 in frames for frames in store.trajectories):
            spans = ", ".join(f"{frames.start}:{frames.stop}" for frames in store.trajectories[:8])
            raise InputError(f"--start {stop} needs the {history} frames before it in one trajectory; they are {spans}")

    def layout(self) -> Layout:
        store, space = self.store, tuple(cut.stop for cut in self.recipe.region(self.store))
        layout = Layout("forecast", "cubes", self.steps, store.channels, space, spacing=store.spacing)
        layout.periods = [n if wraps else None for n, wraps in zip(space, store.periodic, strict=True)]
        layout.transposition = store.attrs["transposition"]
        last = store.arrays["time"].read(self._past[-1], self._past.stop)[0]
        layout.time = last + (store.dt or 1) * np.arange(1, self.steps + 1)
        layout.parameters = {"start": self._past.stop, "settings": self.recipe.evaluate.model_dump()}
        return layout

    def constants(self) -> None:
        return None

    def frames(self, model: Any) -> Iterator[np.ndarray]:
        model.bind(self.store)
        history = model.tensor(self.store.read(self._past.start, self._past.stop, self.recipe.region(self.store)))
        for frames in model.rollout(
            history[None], generator(self.recipe.evaluate.seed, "evaluation", self._past.start)
        ):
            yield from frames[0].cpu().numpy()
