"""A forecast of any length as the source of a store, computed a round at a time. Describing one needs no torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from datastore import InputError, Store
from datastore.convert.source import Layout
from datastore.format.metadata import Trajectory
from hpc.forecasting.config import ForecastRecipe, check_time_series, forecast_channels, has_missing_values

if TYPE_CHECKING:
    from hpc.forecasting.model import Forecaster


class StoreForecast:
    """`steps` frames from frame `start` of a store, which by default is the one after its last.

    Each of `evaluate.members` is one trajectory of the new store.
    """

    def __init__(self, recipe: ForecastRecipe, store: Store, start: int | None, steps: int) -> None:
        check_time_series(store)
        self._recipe, self._store, self._steps = recipe, store, steps
        self.members = recipe.evaluate.members
        history, stop = recipe.model.history, len(store) if start is None else start
        if not any(stop - history in frames and stop - 1 in frames for frames in store.trajectories):
            spans = ", ".join(f"{frames.start}:{frames.stop}" for frames in store.trajectories[:8])
            raise InputError(f"--start {stop} needs the {history} frames before it in one trajectory; they are {spans}")
        self._past, self._trajectory = range(stop - history, stop), store.trajectory_of(stop - 1)

    def layout(self) -> Layout:
        """The source's description: its channels, grid, units, constant fields and the trajectory's parameters."""
        store, steps, members = self._store, self._steps, self.members
        layout = Layout.like(store, "forecast", members * steps, self._recipe.region(store))
        layout.channels = [store.channels[number] for number in forecast_channels(store)]
        layout.dtype, layout.constants = "float32", list(store.meta.constants)
        layout.masked = has_missing_values(store)
        times = store.per_frame("time")
        last = self._past[-1] if times is None else times[self._past[-1]]
        layout.time = np.tile(last + (store.dt or 1) * np.arange(1, steps + 1), members)
        parameters = store.meta.trajectories[self._trajectory].parameters if store.meta.trajectories else {}
        layout.trajectories = [
            Trajectory(start=first, stop=first + steps, parameters=parameters)
            for first in range(0, members * steps, steps)
        ]
        layout.parameters = {
            "start": self._past.stop,
            "settings": self._recipe.evaluate.model_dump(exclude={"members"}),
        }
        return layout

    def constants(self) -> np.ndarray | None:
        """(member, constant, *space): the constant fields of the trajectory that is continued, if there are any."""
        fields = self._store.constants(self._trajectory, self._recipe.region(self._store))
        return np.broadcast_to(fields, (self.members, *fields.shape)) if len(fields) else None

    def frames(self, model: "Forecaster", member: int) -> Iterator[np.ndarray]:
        """One member, frame after frame, each (channel, *space). Cells that the whole history lacks are NaN."""
        from hpc.forecasting.model import member_generator
        from hpc.forecasting.series import Series

        model.bind(self._store)
        series = Series(self._recipe, self._store)
        history = series.read(self._past.start, len(self._past))
        missing = np.isnan(history).all(0)
        conditions = model.tensor(series.conditions(model.fitted.inputs, self._trajectory))
        random = member_generator(self._recipe.evaluate.seed, "evaluation", [self._past.start], member)
        for batch in model.rollout(model.tensor(history)[None], conditions[None], random):
            frames = batch[0].cpu().numpy()
            if series.masked:  # the writer would take a NaN for a missing value
                if not np.isfinite(frames).all():
                    raise InputError("the forecast blew up. Ask for fewer --steps, or train for longer.")
                frames = np.where(missing, np.float32(np.nan), frames)
            yield from frames
