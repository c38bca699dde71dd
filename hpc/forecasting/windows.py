"""Training windows: which frames, crop and symmetry fill each slot of a batch, and reading them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from datastore.common.atomic_io import value_digest
from datastore.common.version import VERSION
from datastore.loading.cache import Loader
from hpc.engine.randomness import generator, shuffled
from hpc.engine.task import Resources
from hpc.forecasting.config import Region
from hpc.forecasting.fitted import Symmetries
from hpc.forecasting.grid import Grid
from hpc.forecasting.model import Forecaster
from hpc.forecasting.prior_cache import PriorCache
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
        """`targets` has each window's first target frame. With a prior, half the cache holds its forecasts."""
        self._recipe, self._series, self._crop, self._targets = model.recipe, series, crop, targets
        room = resources.cache_bytes // 2 if model.fitted.prior_name else 0
        # Lagrangian persistence is made again about as fast as it could be read.
        folder = resources.folder if model.fitted.prior_name == "solver" else None
        self._solutions = PriorCache(room, folder and folder / _prior_digest(model, series))
        mean, std = model.statistics()
        standardise = series.for_all_channels(mean), series.for_all_channels(std)
        self._loader = Loader(series.store, "train", resources.cache_bytes - room, standardise, resources.threads)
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

        For a single round the prior's forecasts come too, as "solved", if all are known by now.
        """
        history, horizon = self._recipe.model.history, self._recipe.model.horizon
        windows, conditions = [], []
        for sample in samples:
            frames = self._loader.window(sample.target - history, history + rounds * horizon, sample.region)
            windows.append(torch.from_numpy(self._series.select(frames, self._zero)))
            whole = self._conditions(self._series.store.trajectory_of(sample.target))
            conditions.append(torch.from_numpy(whole[:, *sample.region]))
        batch = {"window": _stacked(windows), "conditions": _stacked(conditions)}
        known = [self._solutions.get(sample.target) for sample in samples if rounds == 1]
        parts = [whole[:, :, *s.region] for whole, s in zip(known, samples, strict=False) if whole is not None]
        if len(parts) == len(samples):
            batch["solved"] = _stacked(parts)
        return batch

    def solved(self, model: Forecaster, sample: Sample) -> Tensor:
        """The prior's forecast for a sample, (horizon, channel, *crop) on the device.

        The prior shares the data's symmetries, so it runs once per window, on the whole frame as it is stored.
        """
        solved = self._solutions.get(sample.target)
        if solved is None:
            frames = self._series.select(self._loader.window(sample.target - model.history, model.history), self._zero)
            batch = model.prior_forecasts(model.tensor(frames)[None], model.priors(1, self._series.grid))
            assert batch is not None
            solved = batch[0]
            self._solutions.put(sample.target, solved.cpu())
        return solved[:, :, *sample.region].to(model.device)


def _prior_digest(model: Forecaster, series: Series) -> str:
    """Identifies all that the prior's forecasts depend on."""
    buffers = {name: values.tolist() for name, values in model.named_buffers(recurse=False)}
    data = [series.store.identity().digest(), series.grid.shape, model.history, model.horizon]
    return value_digest([model.fitted.model_dump(mode="json"), buffers, data, VERSION])[:16]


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
