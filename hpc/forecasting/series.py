"""A store as a forecaster reads it: the channels that are forecast, on the part of the grid that is used."""

from collections.abc import Sequence

import numpy as np
import torch

from datastore import InputError, Store
from hpc.engine.metadata import DataDescription
from hpc.forecasting import masks
from hpc.forecasting.conditions import parameters_of, stacked_conditions
from hpc.forecasting.config import ForecastRecipe, forecast_channels, has_missing_values, zeros_are_missing
from hpc.forecasting.fitted import Inputs, velocity_channels
from hpc.forecasting.grid import Grid


class Series:
    """Frames, and what stays constant beside them, in the store's units."""

    def __init__(self, recipe: ForecastRecipe, store: Store) -> None:
        self.store, self.region = store, recipe.region(store)
        self._numbers = forecast_channels(store)
        self.channels = [store.meta.channels[number] for number in self._numbers]
        shape = [cut.stop for cut in self.region]
        # An axis that loses one layer keeps the store's word on wrapping, since that layer may repeat the first.
        periodic = [axis.periodic and axis.size - n <= 1 for axis, n in zip(store.meta.axes, shape, strict=True)]
        self.grid = Grid(store.meta.axes).resized(shape, periodic)
        self.velocity = velocity_channels(self.channels, self.grid.dims)
        self.masked, self.zeros_are_missing = (
            has_missing_values(store),
            zeros_are_missing(store) and bool(self.velocity),
        )
        #: The time between frames. Where the store has none, a frame is the unit of time.
        self.dt = store.dt or 1.0

    def description(self) -> DataDescription:
        """What the weights record of this data."""
        used = {
            "channels": [channel.name for channel in self.channels],
            "roles": [channel.role for channel in self.channels],
            "space": list(self.grid.shape),
            "by_name": len(self.channels) < len(self.store.channels),
        }
        return DataDescription.of(self.store).model_copy(update=used)

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation over the training split."""
        mean, std = self.store.statistics()
        return mean[self._numbers], std[self._numbers]

    def steady(self) -> list[int]:
        """The channels that have one value throughout the training split."""
        found = self.store.meta.statistics
        return [index for index, number in enumerate(self._numbers) if found and not found.std[number]]

    def for_all_channels(self, values: np.ndarray) -> np.ndarray:
        """One value per forecast channel, spread over the store's channels. The others get 1."""
        spread = np.ones(len(self.store.channels), np.float32)
        spread[self._numbers] = np.ravel(values)
        return spread

    def select(self, frames: np.ndarray, zero: torch.Tensor | float = 0.0) -> np.ndarray:
        """The forecast channels of the store's (frame, channel, *space), with NaN for whatever is missing.

        `zero` is what a stored 0 has become in each channel, if the frames are standardised.
        """
        frames = frames if len(self._numbers) == frames.shape[1] else frames[:, self._numbers]
        if not self.zeros_are_missing:
            return frames
        return masks.zeros_as_missing(torch.from_numpy(frames), self.velocity, self.grid.dims, zero).numpy()

    def read(self, start: int, count: int, region: Sequence[slice] | None = None) -> np.ndarray:
        """(count, channel, *space) from frame `start`. Missing values are NaN."""
        return self.select(self.store.read(start, start + count, region or self.region))

    def conditions(self, inputs: Inputs, trajectory: int) -> np.ndarray:
        """(condition, *space): one trajectory's constant fields, parameters and spacing, as the network takes them."""
        names = [channel.name for channel in self.store.meta.constants]
        if missing := [scale.name for scale in inputs.constants if scale.name not in names]:
            raise InputError(f"{self.store.path} lacks the constant fields {missing}, which the model takes")
        constants = self.store.constants(trajectory, self.region)[[names.index(s.name) for s in inputs.constants]]
        return stacked_conditions(inputs, self.grid, parameters_of(self.store, trajectory), constants)


def spread(values: np.ndarray | Sequence[int], most: int) -> list[int]:
    """Up to `most` of `values`, evenly spread from the first to the last."""
    places = np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)
    return np.asarray(values, int)[np.unique(places)].tolist()
