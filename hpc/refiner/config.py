"""What the refiner adds to a forecaster's recipe. docs/refiner.md describes each field."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.forecasting import config
from hpc.forecasting.fitted import velocity_channels

_MAX_LEVELS = _MAX_SUBSTEPS = 1000


class Refinement(Settings):
    """The K levels that follow the base forecast. Each adds noise of size σ_k, and removes it in N Euler steps."""

    levels: int = Field(2, ge=0, le=_MAX_LEVELS)
    substeps: int = Field(2, ge=1, le=_MAX_SUBSTEPS)
    schedule: Literal["fixed_range", "ddpm", "ddpm_large", "linear"] = "fixed_range"
    sigma_max: PositiveFloat = 0.01
    sigma_min: PositiveFloat = 0.001
    min_noise: float | None = Field(None, gt=0, lt=1)
    noise: Literal["white", "power", "von_karman", "data"] = "white"
    beta: float | None = Field(5 / 3, ge=-10, le=10)
    k0: PositiveFloat = 4.0
    divergence_free: bool = False
    #: The authors' code takes a Nyquist wavenumber for 0, which gives those planes much of a coloured noise's energy.
    nyquist_as_zero: bool = False
    own_errors: bool = False

    def sigmas(self) -> list[float]:
        """σ_1..σ_K, in the network's units."""
        count = self.levels
        if self.schedule == "fixed_range" or not count:
            return np.geomspace(self.sigma_max, self.sigma_min, count).tolist()
        least = self.min_noise or (0.01 if self.schedule == "ddpm_large" else 4e-7)
        kept = [1 - least ** ((count - j) / count) for j in range(count + 1)]
        ddpm = [math.sqrt(1 - math.prod(kept[: count - k + 1])) for k in range(1, count + 1)]
        return np.linspace(ddpm[0], ddpm[-1], count).tolist() if self.schedule == "linear" else ddpm

    def level_odds(self) -> list[float]:
        """How often training draws each level 0..K."""
        if self.schedule == "fixed_range" and self.levels > 1:
            return [0.5, *[0.5 / self.levels] * self.levels]
        return [1 / (self.levels + 1)] * (self.levels + 1)

    @property
    def needs_spectrum(self) -> bool:
        """Whether the noise is shaped after the training data's spectrum."""
        return self.noise == "data" or (self.noise == "power" and self.beta is None)


class Data(config.Data):
    """The windows, and the layers of the source's files that the paper leaves out."""

    #: Drop the last layer along the files' first axis if their number is odd, as the Taylor-Green files' 65 is.
    drop_last_layer: bool = False
    #: Use at most this many layers along the files' first axis.
    layers: PositiveInt | None = None


class Evaluate(config.Evaluate):
    """What may change after training, including the levels and Euler steps that are taken."""

    levels: NonNegativeInt | None = None
    substeps: int | None = Field(None, ge=1, le=_MAX_SUBSTEPS)


class Config(config.ForecastRecipe):
    """The recipe of `method: refiner`."""

    refine: Refinement = Refinement()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="after")
    def _trained_levels(self) -> Self:
        if (self.evaluate.levels or 0) > self.refine.levels:
            raise ValueError(f"evaluate.levels={self.evaluate.levels}, but training has {self.refine.levels} levels")
        if self.refine.levels and self.train.loss == "crps":
            raise ValueError("train.loss=crps draws its members in one pass; set refine.levels=0")
        return self

    @property
    def is_random(self) -> bool:
        """Whether a forecast depends on its seed."""
        return super().is_random or self.refine.levels > 0

    def region(self, store: Store) -> config.Region:
        """The whole frame, less the layers that `data.layers` and `data.drop_last_layer` leave out."""
        shape, first = list(store.space), (store.meta.transposition or [0]).index(0)
        shape[first] = min(shape[first], self.data.layers or shape[first])
        if self.data.drop_last_layer and shape[first] > 1:
            shape[first] -= shape[first] % 2
        return tuple(slice(0, n) for n in shape)

    def samples(self, store: Store) -> int:
        count = super().samples(store)
        if self.refine.divergence_free and not velocity_channels(store.meta.channels, len(store.space)):
            raise InputError(
                f"refine.divergence_free needs a velocity along every axis; {store.path} has {store.channels}"
            )
        if self.refine.needs_spectrum and config.has_missing_values(store):
            raise InputError(f"{store.path} has missing values, so no spectrum for the noise. Set refine.noise=white.")
        return count
