"""The fields that every recipe shares. docs/recipes.md describes each."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from datastore import InputError, Store
from datastore.common.settings import Settings, flatten


class Train(Settings):
    """The optimisation, and how often a run logs, validates and saves."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch: PositiveInt = 1
    micro_batch: PositiveInt | None = None
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-4
    min_lr: NonNegativeFloat = 0.0
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    momentum: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    clip: NonNegativeFloat | None = 1.0
    ema: float = Field(0.995, ge=0, lt=1)
    ema_warmup: bool = True
    needs_init: bool = False
    validate_every: NonNegativeInt | Literal["epoch"] | None = None
    checkpoint_every: PositiveInt = 1000
    checkpoint_minutes: PositiveFloat = 15
    keep: PositiveInt = 3
    log_every: PositiveInt = 1
    max_skips: PositiveInt = 5

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set train.steps or train.epochs")
        return self

    def lr_at(self, step: int, total: int) -> float:
        """The learning rate of the update that follows `step` finished ones."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        if self.schedule == "constant":
            return self.lr
        floor = min(self.min_lr, self.lr)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * (step - self.warmup) / (total - self.warmup))) / 2

    def ema_at(self, step: int) -> float:
        """The decay is warmed up, or a slow average would leave a short run at its initial weights."""
        return min(self.ema, (1 + step) / (10 + step)) if self.ema_warmup else self.ema


class Engine(Settings):
    """How a run uses its machines. None of it changes what is learned, apart from rounding."""

    backend: Literal["ddp", "deepspeed"] = "ddp"
    zero: Literal[1, 2] = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: Literal["auto", "none", "norms", "blocks"] = "auto"
    memory_gb: PositiveFloat | None = None
    cache_gb: NonNegativeFloat | None = None
    timeout: PositiveFloat = 900
    wandb: str | None = None

    @field_validator("zero", mode="before")
    @classmethod
    def _no_stage_three(cls, stage: Any) -> Any:
        if stage == 3:
            raise ValueError("ZeRO-3 shards weights, but activations are what fills memory here; use 1 or 2")
        return stage


class Recipe(Settings):
    """A method's recipe adds sections of its own. Those under `evaluate` may change after training."""

    method: str
    description: str = ""
    seed: NonNegativeInt = 0
    train: Train
    engine: Engine = Engine()
    evaluate: Settings = Settings()

    def samples(self, store: Store) -> int:
        """The number of training samples in an epoch. Raises InputError if the store does not suit the recipe."""
        if not (count := len(store.windows(self.training_split(), 1))):
            raise InputError(f"{store.path} has too few frames: none is in its train split")
        return count

    def training_split(self) -> str:
        """The split whose frames training draws on."""
        return "train"

    def check_files(self) -> None:
        """Raises InputError if evaluation would need a file that is not there."""

    def default_split(self, store: Store) -> str:
        """What `evaluate` scores unless it is told."""
        return "test"

    def total_steps(self, store: Store) -> int:
        """The length of the run, from train.steps or train.epochs."""
        samples = self.samples(store)
        return self.train.steps or math.ceil((self.train.epochs or 0) * samples / self.train.batch)

    def validation_interval(self, store: Store) -> int:
        """The steps from one validation to the next; 0 for none."""
        every = self.train.validate_every
        if every == "epoch":
            return math.ceil(self.samples(store) / self.train.batch)
        return max(1, self.total_steps(store) // 10) if every is None else every

    def check_ranks(self, ranks: int) -> None:
        """Raises InputError if the batch cannot be shared by this many ranks."""
        if self.train.batch < ranks:
            raise InputError(
                f"train.batch={self.train.batch} is the global batch, and cannot be shared by {ranks} ranks. "
                f"Set train.batch={ranks} or more, or use fewer ranks."
            )


#: Sections and keys that may change between one start of a run and the next.
_FREE = (
    "description",
    "engine",
    "evaluate",
    *(f"train.{key}" for key in ("steps", "epochs", "micro_batch", "validate_every", "log_every", "max_skips")),
    *(f"train.{key}" for key in ("checkpoint_every", "checkpoint_minutes", "keep", "needs_init")),
)


def fixed_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a stored recipe that a run keeps for life, by their dotted keys."""
    settings = flatten(dict(recipe))
    return {key: value for key, value in settings.items() if key not in _FREE and key.partition(".")[0] not in _FREE}
