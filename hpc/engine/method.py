"""A method as the commands see it. This module imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from datastore import InputError, Store
from hpc.engine.config import Recipe
from hpc.engine.evaluator import Details, Evaluator, Row
from hpc.engine.metadata import DataDescription, Json

if TYPE_CHECKING:
    from matplotlib.animation import Animation
    from matplotlib.figure import Figure

    from datastore.convert.source import Layout
    from hpc.engine.model import Model
    from hpc.engine.task import Task, Weights

RecipeT = TypeVar("RecipeT", bound=Recipe)


@dataclass(frozen=True)
class Imported:
    """Someone else's checkpoint in our terms."""

    #: The method's own sections of a recipe.
    sections: Json
    data: DataDescription
    weights: "Weights"
    fitted: Json = field(default_factory=dict)
    #: An average of the weights that was saved beside them, for --init to restore.
    ema: "Weights | None" = None
    notes: list[str] = field(default_factory=list)


class FrameForecast(Protocol):
    """The frames that `eddyline forecast` writes. Making one checks the request, and needs no torch."""

    #: The number of independent forecasts, which follow one another in the new store.
    members: int

    def layout(self) -> "Layout":
        """The description of the new store. Its `parameters` must hold every setting that the frames depend on."""

    def constants(self) -> np.ndarray | None:
        """The new store's constant fields, as (trajectory, constant, *space), if it has any."""

    def frames(self, model: Any, member: int) -> Iterator[np.ndarray]:
        """One member, frame after frame, each (channel, *space) in physical units."""


class BlockSampler(Protocol):
    """The samples that `eddyline sample` writes, in blocks that do not depend on each other."""

    blocks: int

    def layout(self) -> "Layout":
        """The description of the samples. Its `parameters` must hold every setting that they depend on."""

    def draw(self, model: Any, block: int) -> np.ndarray:
        """One block, as (sample, channel, *space) in physical units."""


class Method(ABC, Generic[RecipeT]):
    """The entry of a method: its recipe, and how to make each of its parts.

    `task` and `model` are enough to train it and to load its weights. Each further part enables a command. A built-in
    method imports a part when it is first asked for, so that reading a recipe or a result needs no torch.
    """

    recipe: type[RecipeT]

    @abstractmethod
    def task(self, recipe: RecipeT, store: Store) -> "Task[RecipeT, Any]":
        """What `train` needs."""

    @abstractmethod
    def model(self, recipe: RecipeT, data: DataDescription, fitted: Json) -> "Model":
        """A model for saved weights to be loaded into, from the `data` and `fitted` of the one that was saved."""

    def evaluator(self, recipe: RecipeT, store: Store, split: str) -> Evaluator:
        """What `evaluate` and `replay` score."""
        raise _lacks(recipe, "evaluate")

    def figures(self, rows: list[Row], details: Details) -> "Iterator[tuple[str, Figure | Animation]]":
        """The captions and figures that `report` shows, from what the evaluator's `summarise` gave."""
        return iter(())

    def forecast(self, recipe: RecipeT, store: Store, start: int | None, steps: int) -> FrameForecast:
        """`steps` frames from frame `start` of a store, which by default is the one after its last."""
        raise _lacks(recipe, "forecast into a store")

    def sampler(self, recipe: RecipeT, data: DataDescription, count: int) -> BlockSampler:
        """`count` samples."""
        raise _lacks(recipe, "draw samples")

    def pictures(self, recipe: RecipeT, samples: np.ndarray, comment: str) -> dict[str, bytes]:
        """PNG files of (sample, channel, *space) that carry `comment`, by what each adds to the name: "" or "@4x"."""
        raise _lacks(recipe, "draw pictures of samples")

    def import_checkpoint(self, checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
        """The contents of a torch file in our terms, or None if it is not this method's."""
        return None

    def export(self, recipe: RecipeT, model: Any, folder: Path) -> Json:
        """Writes a float32 model on the CPU as a submission, and describes what it wrote."""
        raise _lacks(recipe, "export a submission")

    def score_files(self, predictions: Path, targets: Path, settings: Json) -> Json | None:
        """The scores of anyone's forecast, or None if the method defines none."""
        return None


def _lacks(recipe: Recipe, ability: str) -> InputError:
    return InputError(f"the {recipe.method} method cannot {ability}")
