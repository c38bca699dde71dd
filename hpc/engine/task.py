"""What a method gives the engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

Batch = dict[str, Tensor]
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Cost:
    """What one sample costs in a training step."""

    flops: float
    #: Peak bytes under each kind of recomputation that the model offers, cheapest kind first.
    memory: dict[str, float]


@dataclass(frozen=True)
class Setup:
    """What the engine has decided for this rank."""

    device: torch.device
    recompute: str
    cache_bytes: int
    threads: int


class Task(Protocol):
    #: The validation score, lower being better, that picks the weights to keep. With None the last are kept.
    best: str | None = None
    #: The number of validation items.
    validations: int
    #: Stored with the weights, and passed back to the method when its model is rebuilt.
    facts: dict[str, Any]
    #: Decisions that the user should know about.
    notes: list[str]

    def build(self) -> Any:
        """A new model, with its normalisation fitted and held in buffers."""

    def remap(self, weights: Weights) -> Weights:
        """Another run's weights under this model's names, for --init."""
        return weights

    def cost(self, model: Any, itemsize: int) -> Cost:
        """`itemsize` is the number of bytes in one activation."""

    def prepare(self, model: Any, setup: Setup) -> None:
        """Called once the model has its starting weights, before any batch is asked for."""

    def batch(self, step: int, slots: range) -> Batch:
        """These slots of the global batch, along each tensor's first axis.

        It must be a pure function of (seed, step, slot). It is called ahead of time, from several threads.
        """

    def loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Means over the batch: "loss" is minimised, and any others are logged."""

    def validate(self, model: Any, item: int) -> dict[str, float]:
        """The scores of one validation item. The engine averages them over the items."""

    def preview(self, model: Any, path: Path) -> None:
        """May draw a PNG of what the model does now. It is called on rank 0 after each validation."""
        return None
