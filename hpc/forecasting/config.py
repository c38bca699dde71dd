"""The recipe of a forecaster. docs/forecasting.md describes each field. This module imports no torch."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine import config, plugins

#: The limits lie far beyond any use. They turn a mistyped number into a message before anything is allocated.
_MAX_WIDTH, _MAX_BLOCKS, _MAX_FRAMES, _MAX_ROUNDS = 4096, 64, 1024, 100_000
MAX_MEMBERS = 1000
#: The backbones that have a short name.
NETWORKS = ("unet", "gated")

Region = tuple[slice, ...]


def _built_in_or_reference(name: str, built_in: tuple[str, ...], example: str) -> str:
    if name not in built_in and not plugins.is_reference(name):
        raise ValueError(f"choose {' or '.join(built_in)}, or name your own as module:name, such as {example}")
    return name


class Network(Settings):
    """The backbone, and what it sees and predicts."""

    network: str = "unet"
    #: Keyword arguments for a user's network. The built-in ones have the three fields that follow.
    options: dict[str, JsonValue] = Field(default={})
    width: int = Field(64, ge=2, le=_MAX_WIDTH, multiple_of=2)
    multipliers: list[Annotated[int, Field(ge=1)]] = Field(default=[1, 2, 2, 4], min_length=1, max_length=8)
    blocks: int = Field(2, ge=1, le=_MAX_BLOCKS)
    history: int = Field(5, ge=1, le=_MAX_FRAMES)
    horizon: int = Field(5, ge=1, le=_MAX_FRAMES)
    residual: bool = False
    periodic: bool = False
    #: `auto` and `lagrangian` are chosen by measurement. True is a solver that starts from the last frame alone.
    prior: bool | Literal["auto", "lagrangian"] = False
    #: Input channels of white noise, which make each forecast one member of an ensemble.
    noise: int = Field(0, ge=0, le=_MAX_WIDTH)

    @field_validator("network")
    @classmethod
    def _names_a_network(cls, name: str) -> str:
        return _built_in_or_reference(name, NETWORKS, "my_nets:Net")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.prior and not self.residual:
            raise ValueError("model.prior needs model.residual=true, since the network corrects the prior")
        if self.options and self.network in NETWORKS:
            raise ValueError("model.options is for your own network; ours have width, multipliers and blocks")
        if (widest := self.width * max(self.multipliers)) > _MAX_WIDTH:
            raise ValueError(f"model.width times model.multipliers gives {widest} channels; the most is {_MAX_WIDTH}")
        return self


class Train(config.Train):
    """The optimisation, with the loss that it minimises."""

    loss: str = "mse"

    @field_validator("loss")
    @classmethod
    def _names_a_loss(cls, name: str) -> str:
        return _built_in_or_reference(name, ("mse", "mae", "crps"), "my_losses:spectral")


class Data(Settings):
    """How training windows are cut from a store."""

    crop: int | None = Field(None, ge=4)
    augment: bool = False
    rounds: int = Field(1, ge=1, le=_MAX_ROUNDS)
    #: A window has at least this many frames before its first target, so a shorter history keeps the same targets.
    lead_in: int | None = Field(None, ge=1, le=_MAX_FRAMES)
    #: The trajectories' parameters that the network is told. By default, those that vary in the training split.
    parameters: list[str] | None = None


class Evaluate(Settings):
    """What may change after training."""

    rounds: int = Field(3, ge=1, le=_MAX_ROUNDS)
    stride: PositiveInt | None = None
    project: Literal["auto", "off", "end", "level"] = "off"
    seed: NonNegativeInt = 0
    members: int = Field(1, ge=1, le=MAX_MEMBERS)

    @field_validator("project", mode="before")
    @classmethod
    def _bare_off(cls, value: object) -> object:
        """YAML reads a bare `off` as false."""
        return "off" if value is False else value


class Engine(config.Engine):
    """The engine's settings, and whether the U-Net's norms are compiled."""

    compile: bool = False


class ForecastRecipe(config.Recipe):
    """A forecaster maps `model.history` frames to the next `model.horizon`. One such step is called a round."""

    train: Train
    engine: Engine = Engine()
    model: Network = Network()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="after")
    def _solver_sees_the_box(self) -> Self:
        if self.model.prior and self.data.crop and self.data.rounds > 1:
            raise ValueError("with model.prior, data.rounds > 1 needs whole frames; set data.crop=null")
        return self

    @model_validator(mode="after")
    def _members_differ(self) -> Self:
        if self.train.loss == "crps" and not self.model.noise:
            raise ValueError("train.loss=crps compares members, which need model.noise=4 or so in order to differ")
        if self.evaluate.members > 1 and not self.is_random:
            raise ValueError("this model draws no noise, so its members would all be the same; train refiner/ensemble")
        return self

    @property
    def is_random(self) -> bool:
        """Whether a forecast depends on its seed."""
        return self.model.noise > 0

    @model_validator(mode="after")
    def _drop_idle_lead_in(self) -> Self:
        """One that the history covers changes nothing, and must not make two runs count as different."""
        if self.data.lead_in and self.data.lead_in <= self.model.history:
            self.data = self.data.model_copy(update={"lead_in": None})
        return self

    @property
    def lead_in(self) -> int:
        """The frames of a window that come before its first target."""
        return self.data.lead_in or self.model.history

    def first_targets(self, store: Store, split: str, rounds: int, stride: int = 1) -> np.ndarray:
        """For each window of a split that is long enough for `rounds`, the first frame to be forecast."""
        return store.windows(split, self.lead_in + rounds * self.model.horizon, stride) + self.lead_in

    def region(self, store: Store) -> Region:
        """The part of each frame that is used. It starts at the first point of each axis."""
        return tuple(slice(0, n) for n in store.space)

    def samples(self, store: Store) -> int:
        """The number of training windows. Raises InputError if the store is not a time series that has one."""
        check_time_series(store)
        if not (count := len(self.first_targets(store, "train", self.data.rounds))):
            length, spans = self.lead_in + self.data.rounds * self.model.horizon, store.split("train")
            keys = "data.lead_in" if self.lead_in > self.model.history else "model.history"
            raise InputError(
                f"{store.path} has too few frames: a window needs {length} consecutive ones, and the longest run of "
                f"its training split has {max(map(len, spans), default=0)}. Convert more, change the splits with "
                f"`eddyline data split`, or shorten {keys} and model.horizon."
            )
        return count


def check_time_series(store: Store) -> None:
    """Raises InputError unless the store's frames are 2D or 3D fields that follow one another in time."""
    ordered = store.kind in ("cubes", "runs") or (store.kind == "snapshots" and store.dt is not None)
    if not ordered or len(store.space) not in (2, 3):
        raise InputError(
            f"{store.path} holds independent {store.kind}, and a forecaster needs a time series of 2D or 3D fields"
        )


def zeros_are_missing(store: Store) -> bool:
    """Whether a velocity of exactly 0 marks a masked cell, as it does in RealPDE's runs."""
    return store.meta.provenance.format in ("realpde", "simulated-wake")


def has_missing_values(store: Store) -> bool:
    """Whether the store marks cells as missing, by NaN or by zeros."""
    return store.meta.masked or zeros_are_missing(store)


def forecast_channels(store: Store) -> list[int]:
    """The numbers of the store's channels that are forecast: all but the tangents, which are rates of change."""
    return [index for index, role in enumerate(store.roles) if role != "tangent"]
