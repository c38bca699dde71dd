"""Training windows: which frames, crop and symmetry fill each slot of a batch, and reading them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from datastore.loading.cache import Loader
from hpc.engine.randomness import generator, shuffled
from hpc.engine.task import Resources
from hpc.forecasting.config import Region
from hpc.forecasting.fitted import Symmetries
from hpc.forecasting.grid import Grid
from hpc.forecasting.model import Forecaster
from hpc.forecasting.series import Series
from hpc.forecasting.symmetries import Augmenter, Move, grid_orientations

#: The conditions of this many trajectories are kept in memory.
_CACHED_CONDITIONS = 8


@dataclass(frozen=True)
class Sample:
    """One slot of a batch. It is a pure function of (seed, step, slot)."""

    step: int
    slot: int
    #: The first frame to be forecast.
    target: int
    region: Region
    move: Move | None
    #: Two uniform random numbers in [0, 1), for the objective to use.
    uniforms: tuple[float, float]


class Windows:
    """Draws and reads the training windows of a model, in its standardised units, from any number of threads."""

    def __init__(
        self, model: Forecaster, series: Series, crop: Grid, targets: np.ndarray, resources: Resources
    ) -> None:
        """`targets` has each window's first target frame. With a solver prior, half the cache holds its forecasts."""
        self._recipe, self._series, self._crop, self._targets = model.recipe, series, crop, targets
        self._room = resources.cache_bytes // 2 if model.fitted.solver else 0
        self._solutions: dict[int, Tensor] = {}
        mean, std = model.statistics()
        standardise = series.for_all_channels(mean), series.for_all_channels(std)
        self._loader = Loader(series.store, "train", resources.cache_bytes - self._room, standardise, resources.threads)
        self._zero = torch.from_numpy(-mean * (1 / std))  # rounded as the loader rounds it
        inputs = model.fitted.inputs
        self._conditions = lru_cache(_CACHED_CONDITIONS)(lambda trajectory: series.conditions(inputs, trajectory))
        self.augmenter = None
        if symmetries := _symmetries(model, crop):
            self.augmenter = Augmenter(symmetries, model.fitted.channels, (mean, std), resources.device)

    def draw(self, step: int, slots: range) -> list[Sample]:
        """The samples in these slots of a step's global batch."""
        recipe, shape = self._recipe, self._crop.shape
        targets = self._targets[shuffled(recipe.seed, step, slots, recipe.train.batch, len(self._targets))]
        samples = []
        for slot, target in zip(slots, targets.tolist(), strict=True):
            random = generator(recipe.seed, "sample", step, slot)
            first = random.random()
            corner = random.integers(np.subtract(self._series.grid.shape, shape) + 1).tolist()
            uniforms = first, random.random()
            region = tuple(slice(low, low + n) for low, n in zip(corner, shape, strict=True))
            move = self.augmenter.draw(random, shape) if self.augmenter else None
            samples.append(Sample(step, slot, target, region, move, uniforms))
        return samples

    def read(self, samples: list[Sample], rounds: int) -> dict[str, Tensor]:
        """The samples' "window", (batch, time, channel, *space), and their "conditions", before any symmetry.

        The solver's forecasts come too, as "solved", if all are known by now.
        """
        history, horizon = self._recipe.model.history, self._recipe.model.horizon
        windows, conditions = [], []
        for sample in samples:
            frames = self._loader.window(sample.target - history, history + rounds * horizon, sample.region)
            windows.append(torch.from_numpy(self._series.select(frames, self._zero)))
            whole = self._conditions(self._series.store.trajectory_of(sample.target))
            conditions.append(torch.from_numpy(whole[:, *sample.region]))
        batch = {"window": _stacked(windows), "conditions": _stacked(conditions)}
        if all(sample.target in self._solutions for sample in samples):
            batch["solved"] = _stacked([self._solutions[sample.target][:, :, *sample.region] for sample in samples])
        return batch

    def solved(self, model: Forecaster, sample: Sample) -> Tensor:
        """The solver's forecast for a sample, (horizon, channel, *crop) on the device.

        The solver shares the data's symmetries, so it runs once per window, on the whole frame as it is stored.
        """
        solved = self._solutions.get(sample.target)
        if solved is None:
            last = model.tensor(self._series.select(self._loader.window(sample.target - 1, 1), self._zero))
            batch = model.solved(last, model.solvers(1, self._series.grid))
            assert batch is not None
            solved = batch[0]
            if solved.nbytes * (len(self._solutions) + 1) <= self._room:
                self._solutions[sample.target] = solved.cpu()
        return solved[:, :, *sample.region].to(model.device)


def _stacked(parts: list[Tensor]) -> Tensor:
    """A single part is not copied. numpy copies on one thread, where torch would fight the step for the cores."""
    return parts[0][None] if len(parts) == 1 else torch.from_numpy(np.stack([part.numpy() for part in parts]))


def _symmetries(model: Forecaster, crop: Grid) -> Symmetries | None:
    """Those that were fitted. A run of format version 1 goes on with every one that its grid allows."""
    fitted = model.fitted
    if not (fitted.version_1 and model.recipe.data.augment and fitted.velocity):
        return fitted.symmetries
    count, orientations = len(fitted.channels), grid_orientations(crop.axes, fitted.channels)
    return Symmetries(orientations=orientations, shifts=list(crop.periodic), centres=[0.0] * count, units=[1.0] * count)
