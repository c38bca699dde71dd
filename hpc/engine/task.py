"""What a method gives the engine in order to be trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from datastore import Store
from hpc.engine.config import Recipe
from hpc.engine.metadata import WeightsMetadata
from hpc.engine.model import Model

RecipeT = TypeVar("RecipeT", bound=Recipe)
ModelT = TypeVar("ModelT", bound=Model)

#: The engine moves a batch's tensors to the device. Its other values stay on the host, where reading them is free.
Batch = dict[str, Any]
#: Tensors by their names in a state dict.
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class FirstStart:
    """What a task may use while it creates a run's model."""

    #: Where to do heavy fitting. The model itself is made on the CPU.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    #: Raises Stopped if the run has been asked to stop. Call it every few seconds during a long fit.
    check_stop: Callable[[], None] = lambda: None
    #: The metadata and the tensors of the weights that --init names, if any.
    parent: WeightsMetadata | None = None
    parent_weights: Weights | None = None


@dataclass(frozen=True)
class Resources:
    """What this rank may use while it trains."""

    device: torch.device
    cache_bytes: int
    threads: int
    #: Where all ranks and later starts can share results that could be made again, as <16 hex digits>/<number>.npy.
    #: It may not exist yet, and a dry run has none. The subfolder's name must identify all that they depend on.
    folder: Path | None = None


@dataclass(frozen=True)
class Cost:
    """An estimate of what training takes on a CPU, besides the weights and the optimiser."""

    #: Of one sample's forward and backward pass.
    flops: float
    #: One sample's peak bytes under each of the task's `recomputations`.
    memory: dict[str, float]
    #: The peak bytes of validating one item.
    validation: float = 0.0


class Task(ABC, Generic[RecipeT, ModelT]):
    """How a method trains on a store. `create`, `batch` and `loss` are all that it must define.

    Every rank makes a task at every start, so making one should be cheap. Fit things in `create`.
    """

    #: The validation score, lower being better, that picks the weights to keep. With None the last are kept.
    best: str | None = None
    #: The number of validation items.
    validations: int = 0
    #: What the backward pass can compute again instead of keeping it, from the quickest kind to the leanest.
    recomputations: tuple[str, ...] = ("none",)

    def __init__(self, recipe: RecipeT, store: Store) -> None:
        self.recipe, self.store = recipe, store
        #: Decisions that the user should know about. They are logged before the first step.
        self.notes: list[str] = []

    @abstractmethod
    def create(self, start: FirstStart) -> ModelT:
        """A new model, with whatever is fitted to the data in its buffers or in its `fitted`.

        Rank 0 calls this once in a run's life. Other ranks and later starts rebuild the model by `Method.model`.
        """

    def inherit(self, model: ModelT, parent: Weights) -> Weights:
        """For --init: the tensors that a newly created model starts from. By default all are the parent's."""
        return parent

    def prepare(self, model: ModelT, resources: Resources) -> None:
        """Called on every rank once the model has its weights and its device, before any batch is asked for."""

    def set_recomputation(self, model: ModelT, kind: str) -> None:
        """Makes the model train with one of `recomputations`."""

    def estimate(self, model: ModelT, itemsize: int) -> Cost | None:
        """The cost on a CPU, where an activation has `itemsize` bytes. It spares a slow trial pass there.

        With None, and always on a GPU, the engine measures a pass over `largest_batch` instead.
        """
        return None

    @abstractmethod
    def batch(self, step: int, slots: range) -> Batch:
        """The samples in these slots of a step's global batch.

        It must be a pure function of (seed, step, slot). It is called ahead of time, from several threads.
        """

    def largest_batch(self, samples: int) -> Batch:
        """A batch of this many samples that needs as much memory as any does."""
        return self.batch(0, range(samples))

    @abstractmethod
    def loss(self, model: ModelT, batch: Batch) -> dict[str, Tensor]:
        """Means over the batch: "loss" is minimised, and any others are logged. It runs under autocast."""

    def validate(self, model: ModelT, item: int) -> dict[str, float]:
        """The scores of one of the `validations` items. The engine averages them over the items."""
        return {}

    def preview(self, model: ModelT, path: Path) -> None:
        """May draw a PNG of what the model does now. It is called on rank 0 after each validation."""
