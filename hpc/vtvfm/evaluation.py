"""Samples against the truth, always beside what the truth scores against itself."""

from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.loading.cache import Loader
from hpc.engine.evaluator import Evaluator, Row, Sums
from hpc.engine.metadata import DataDescription
from hpc.engine.randomness import generator
from hpc.vtvfm import scores
from hpc.vtvfm.config import Config
from hpc.vtvfm.drawing import Drawer, block_size, state_shape

_MOST_COMPARED = 10_000
TRUTH, NOISE = "truth against truth", "white noise"


def choose(recipe: Config, store: Store, split: str) -> Evaluator:
    from hpc.vtvfm.fid import Frechet

    return (Frechet if recipe.evaluate.fid_network else Draws)(recipe, store, split)


def shown(samples: np.ndarray) -> list[Any]:
    """A few samples, rounded, for the report."""
    few = samples[: 2000 if samples.ndim == 2 else max(1, min(32, 100_000 // samples[0].size))]
    return few.tolist() if few.dtype == np.uint8 else np.char.mod("%.4g", few).astype(float).tolist()


class Draws(Evaluator):
    """Each item compares one draw of samples with one draw of the truth."""

    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        settings, self._recipe, self._store, self._split = recipe.evaluate, recipe, store, split
        self._pool, self.frames, self.notes = store.windows(split, 1), store.split(split), list[str]()
        self._points, self._jitter = store.kind == "points", recipe.jitter(store)
        self._count = asked = settings.samples or (2000 if self._points else 128)
        if asked > _MOST_COMPARED:
            raise InputError(f"samples={asked}: a draw compares at most {_MOST_COMPARED:,}. Raise draws instead.")
        if not self._jitter or not len(self._pool):
            self._count = min(asked, len(self._pool) // 2)
        if self._count < 2:
            raise InputError(f"the {split} split of {store.path} has {len(self._pool)} frames, too few to compare with")
        if self._count < asked:
            self.notes.append(f"Each draw has {self._count} samples, half of the {split} split, instead of {asked}.")
        draws = range(settings.draws or (10 if self._points else 2))
        self._sources = [*settings.samplers(), TRUTH, *[NOISE] * (not self._points)]
        self._items = [(source, draw) for source in self._sources for draw in draws]
        self.names = [f"{source.split()[0]}-{draw}" for source, draw in self._items]

    def _truth(self, draw: int) -> np.ndarray:
        """Two independent sets of true samples."""
        random, channels = (
            generator(self._recipe.evaluate.seed, "truth", draw),
            state_shape(DataDescription.of(self._store))[0],
        )
        frames = random.choice(self._pool, 2 * self._count, replace=bool(self._jitter))
        loader = Loader(self._store, self._split, limit=(1 << 30) * self._points)
        truth = loader.items(frames)[:, :channels]
        if self._jitter:
            std = self._store.statistics()[1][:channels].reshape(-1, *[1] * len(self._store.space))
            truth = truth + self._jitter * std * random.standard_normal(truth.shape)
        return truth.reshape(2, self._count, *truth.shape[1:])

    def score(self, model: Any, item: int) -> Sums:
        source, draw = self._items[item]
        (truth, samples), record = self._truth(draw), dict[str, Any]()
        if source == NOISE:
            over = {"axis": (0, 2, 3), "keepdims": True}
            samples = generator(0, "noise", draw).normal(truth.mean(**over), truth.std(**over), truth.shape)
        elif source != TRUTH:
            blocks = -(-self._count // block_size(model.data))
            drawer = Drawer(self._recipe, model.data, draw * blocks * block_size(model.data) + self._count, source)
            samples = np.concatenate([drawer.draw(model, block) for block in range(draw * blocks, drawer.blocks)])
            record["calls"] = float(np.mean(drawer.calls))
        if draw == 0 and source != NOISE:
            record["shown"] = shown(samples)
        samples, truth = samples.astype(np.float64), truth.astype(np.float64)
        if self._points:
            return record | {"w2": scores.wasserstein(samples, truth)}
        record["power"] = [scores.power_spectrum(fields).tolist() for fields in (samples, truth)]
        return record | {
            "mmd": scores.mmd(samples, truth),
            "gradient": list(map(scores.gradient_energy, (samples, truth))),
        }

    def summarise(self, records: list[Sums]) -> tuple[list[Row], dict[str, Any]]:
        groups = {s: [r for r, (own, _) in zip(records, self._items, strict=True) if own == s] for s in self._sources}
        means = {
            s: {key: np.mean([r[key] for r in group], 0) for key in group[0] if key != "shown"}
            for s, group in groups.items()
        }
        rows: list[Row] = []
        for source, mean in means.items():
            values: dict[str, float] = {key: float(mean[key]) for key in ("calls", "w2", "mmd") if key in mean}
            if self._points and source != TRUTH:
                values["w2_over_floor"] = values["w2"] / float(means[TRUTH]["w2"] or np.nan)
            elif not self._points:
                values["psd_log_l2"] = scores.spectrum_gap(*mean["power"])
                values["derivative_gap"] = float(abs(mean["gradient"][0] / mean["gradient"][1] - 1))
            rows.append(Row(labels={"samples": source}, values={**values}))
        pictures = {source.split()[0]: group[0]["shown"] for source, group in groups.items() if "shown" in group[0]}
        spectra = {
            s.split(" against")[0]: mean["power"][int(s == TRUTH)].tolist()
            for s, mean in means.items()
            if "power" in mean
        }
        return rows, {"kind": self._store.kind, "samples": pictures, "spectra": spectra}
