"""Samples against the truth, always beside what the truth scores against itself."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from datastore import InputError, Store
from datastore.loading.cache import Loader
from hpc.engine.evaluator import Details, Evaluator, Row, Sums
from hpc.engine.randomness import generator
from hpc.vtvfm import scores
from hpc.vtvfm.config import Config, refuse_masked
from hpc.vtvfm.sampling import Sampler, block_size

if TYPE_CHECKING:
    from hpc.vtvfm.model import Generator

TRUTH, NOISE = "truth against truth", "white noise"
#: Exact transport and MMD hold a matrix of all pairs, which for this many samples takes gigabytes.
_MOST_COMPARED = 10_000
#: The default samples in a draw, and draws. W2 between two true sets of points varies twofold from draw to draw.
_POINTS, _POINT_DRAWS, _FIELDS, _FIELD_DRAWS = 2000, 10, 128, 2
#: A report shows at most this many fields, and of large ones as many as make this many values.
_SHOWN_FIELDS, _SHOWN_VALUES = 32, 100_000
#: Points are read one at a time, so they are cached. Fields are not.
_POINT_CACHE_BYTES = 1 << 30


def shown(samples: np.ndarray) -> list[Any]:
    """A few samples, rounded, for the report."""
    few = samples[: _POINTS if samples.ndim == 2 else max(1, min(_SHOWN_FIELDS, _SHOWN_VALUES // samples[0].size))]
    return few.tolist() if few.dtype == np.uint8 else np.char.mod("%.6g", few).astype(float).tolist()


class Comparison(BaseModel):
    """One draw of samples against one of the truth. Points have the first two distances, and fields the rest."""

    w2: float | None = None
    sliced_w2: float | None = None
    mmd: float | None = None
    #: Of the samples, and then of the truth.
    power: tuple[list[float], list[float]] | None = None
    gradient: tuple[float, float] | None = None
    #: The mean network calls for a block, if the samples are the model's.
    calls: float | None = None
    shown: list[Any] | None = None


class DistanceEvaluator(Evaluator):
    """Each item compares one draw from a sampler, from the truth or from white noise with one draw of the truth."""

    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        refuse_masked(store)
        settings, self._recipe, self._store, self._split = recipe.evaluate, recipe, store, split
        self._pool, self.frames = store.windows(split, 1), store.split(split)
        self._points, self._jitter = store.kind == "points", recipe.jitter(store)
        self._count = asked = settings.samples or (_POINTS if self._points else _FIELDS)
        if asked > _MOST_COMPARED:
            raise InputError(f"samples={asked}: a draw compares at most {_MOST_COMPARED:,}. Raise draws instead.")
        if not self._jitter or not len(self._pool):
            self._count = min(asked, len(self._pool) // 2)
        if self._count < 2:
            raise InputError(f"the {split} split of {store.path} has {len(self._pool)} frames, too few to compare with")
        if self._count < asked:
            self.notes = [f"Each draw has {self._count} samples, half of the {split} split, instead of {asked}."]
        draws = range(settings.draws or (_POINT_DRAWS if self._points else _FIELD_DRAWS))
        self._sources = [*settings.samplers(), TRUTH] if self._points else [*settings.samplers(), TRUTH, NOISE]
        self._items = [(source, draw) for source in self._sources for draw in draws]
        self.names = [f"{source.split()[0]}-{draw}" for source, draw in self._items]

    def _truth(self, draw: int, std: np.ndarray) -> np.ndarray:
        """Two independent sets of true samples, (2, sample, channel, *space). `std` is each channel's, for jitter."""
        random = generator(self._recipe.evaluate.seed, "truth", draw)
        frames = random.choice(self._pool, 2 * self._count, replace=bool(self._jitter))
        loader = Loader(self._store, self._split, limit=_POINT_CACHE_BYTES if self._points else 0)
        truth = loader.items(frames)[:, : len(std)]
        if self._jitter:
            truth = truth + self._jitter * std * random.standard_normal(truth.shape)
        return truth.reshape(2, self._count, *truth.shape[1:])

    def score(self, model: "Generator", item: int) -> Sums:
        source, draw = self._items[item]
        mean, std = (values[: model.shape[0]] for values in model.statistics())
        (truth, samples), found = self._truth(draw, std), Comparison()
        if source == NOISE:
            moments = truth.mean((0, 2, 3), keepdims=True), truth.std((0, 2, 3), keepdims=True)
            samples = generator(0, "noise", draw).normal(*moments, truth.shape)
        elif source != TRUTH:
            size, settings = block_size(model.data), self._recipe.evaluate.model_copy(update={"sampler": source})
            first = draw * math.ceil(self._count / size)  # each draw has blocks of its own
            sampler = Sampler(self._recipe, model.data, first * size + self._count, settings)
            samples = np.concatenate([sampler.draw(model, block) for block in range(first, sampler.blocks)])
            found.calls = float(np.mean(sampler.calls))
        if draw == 0 and source != NOISE:
            found.shown = shown(samples)
        samples, truth = samples.astype(np.float64), truth.astype(np.float64)
        if self._points:
            found.w2 = scores.wasserstein(samples, truth)
        # Every other score sees each channel in its own standard deviations, so that none depends on units.
        samples, truth = ((x - mean) / np.where(std > 0, std, 1) for x in (samples, truth))
        if self._points:
            found.sliced_w2 = scores.sliced_wasserstein(samples, truth)
        else:
            found.mmd = scores.mmd(samples, truth)
            found.power = scores.power_spectrum(samples).tolist(), scores.power_spectrum(truth).tolist()
            found.gradient = scores.gradient_energy(samples), scores.gradient_energy(truth)
        return found.model_dump(exclude_none=True)

    def summarise(self, items: list[Sums]) -> tuple[list[Row], Details]:
        draws: dict[str, list[Comparison]] = {source: [] for source in self._sources}
        for (source, _), item in zip(self._items, items, strict=True):
            draws[source].append(Comparison.model_validate(item))

        def mean(source: str, name: str) -> np.ndarray:
            return np.mean([getattr(draw, name) for draw in draws[source]], 0)

        rows, pictures, spectra = [], {}, {}
        for source in self._sources:
            first, title = draws[source][0], source.removesuffix(" against truth")
            names = [name for name in ("calls", "w2", "sliced_w2", "mmd") if getattr(first, name) is not None]
            values: dict[str, float | None] = {name: float(mean(source, name)) for name in names}
            if not self._points:
                (ours, theirs), (slope, true_slope) = mean(source, "power"), mean(source, "gradient")
                values["psd_log_l2"] = scores.spectrum_gap(ours, theirs)
                values["derivative_gap"] = float(abs(slope / true_slope - 1))
                spectra[title] = (theirs if source == TRUTH else ours).tolist()
            elif source != TRUTH:
                floor = mean(TRUTH, "w2")
                values["w2_over_floor"] = float(mean(source, "w2") / floor) if floor else None
            if first.shown is not None:
                pictures[title] = first.shown
            rows.append(Row(labels={"samples": source}, values={**values}))
        return rows, {"kind": self._store.kind, "samples": pictures, "spectra": spectra}
