"""The refiner's recipe. docs/refiner.md describes each field."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine.config import Engine, Recipe


class Network(Settings):
    width: int = Field(64, ge=2, multiple_of=2)
    multipliers: list[PositiveInt] = Field(default=[1, 2, 2, 4], min_length=1, max_length=8)
    blocks: PositiveInt = 2
    history: PositiveInt = 5
    horizon: PositiveInt = 5
    residual: bool = False
    periodic: bool = False
    prior: bool = False

    @model_validator(mode="after")
    def _prior_is_corrected(self) -> Self:
        if self.prior and not self.residual:
            raise ValueError("model.prior needs model.residual=true, since the network corrects the solver")
        return self


class Refinement(Settings):
    levels: int = Field(2, ge=0, le=1000)
    substeps: PositiveInt = 2
    schedule: Literal["fixed_range", "ddpm", "ddpm_large", "linear"] = "fixed_range"
    sigma_max: PositiveFloat = 0.01
    sigma_min: PositiveFloat = 0.001
    min_noise: float | None = Field(None, gt=0, lt=1)
    noise: Literal["white", "power", "von_karman", "data"] = "white"
    beta: float | None = 5 / 3
    k0: PositiveFloat = 4.0
    divergence_free: bool = False
    own_errors: bool = False

    def sigmas(self) -> list[float]:
        """σ_1..σ_K."""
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


class Data(Settings):
    crop: int | None = Field(None, ge=4)
    augment: bool = False
    rounds: PositiveInt = 1
    drop_last_layer: bool = False


class Evaluate(Settings):
    rounds: PositiveInt = 3
    stride: PositiveInt | None = None
    levels: NonNegativeInt | None = None
    substeps: PositiveInt | None = None
    project: Literal["off", "end", "level"] = "off"
    seed: NonNegativeInt = 0


class CubeEngine(Engine):
    compile: bool = False


class Config(Recipe):
    engine: CubeEngine = CubeEngine()
    model: Network = Network()
    refine: Refinement = Refinement()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="after")
    def _trained_levels(self) -> Self:
        if (self.evaluate.levels or 0) > self.refine.levels:
            raise ValueError(f"evaluate.levels={self.evaluate.levels}, but training has {self.refine.levels} levels")
        return self

    @model_validator(mode="after")
    def _solver_sees_the_box(self) -> Self:
        if self.model.prior and self.data.crop and self.data.rounds > 1:
            raise ValueError("with model.prior, data.rounds > 1 needs whole cubes; set data.crop=null")
        return self

    def window(self, rounds: int) -> int:
        return self.model.history + rounds * self.model.horizon

    def region(self, store: Store) -> tuple[slice, ...]:
        """The part of each cube that is used: the paper drops the 65th layer of its Taylor-Green files."""
        source_axes = store.attrs["transposition"] or range(3)
        dropped = [
            self.data.drop_last_layer and a == 0 and n % 2 == 1 for a, n in zip(source_axes, store.space, strict=True)
        ]
        return tuple(slice(0, n - drop) for n, drop in zip(store.space, dropped, strict=True))

    def samples(self, store: Store) -> int:
        if store.kind != "cubes":
            raise InputError(f"{store.path} holds {store.kind}, and the refiner trains on cubes")
        length, spans = self.window(self.data.rounds), store.split("train")
        if not (count := len(store.windows("train", length))):
            raise InputError(
                f"{store.path} has too few frames: a window needs {length} consecutive ones, and the longest run of "
                f"its training split has {max(map(len, spans), default=0)}. Convert more, change the splits with "
                "`eddyline data split`, or shorten model.history and model.horizon."
            )
        if self.refine.divergence_free and not {"u", "v", "w"} <= set(store.channels):
            raise InputError(f"refine.divergence_free needs u, v and w; {store.path} has {store.channels}")
        return count
