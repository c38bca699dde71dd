"""Replays whole trajectories through a live forecaster, beside two trivial ones."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from datastore import InputError, Store
from datastore.format.splits import matching
from hpc.engine.evaluator import Details, Evaluator, Row, Sums
from hpc.streaming import scores
from hpc.streaming.config import Config

if TYPE_CHECKING:
    from hpc.streaming.live import Stream
    from hpc.streaming.model import Forecaster


def _mean_of_known(values: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """Leaves NaN out, and gives NaN where there is nothing else, without numpy's warning."""
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values, 0).sum(axis) / known.sum(axis)


def _cell_means(window: np.ndarray) -> np.ndarray:
    """Each cell's mean over time, or the mean of the other cells for one that is missing throughout."""
    means = _mean_of_known(window)
    return np.where(np.isnan(means), np.nan_to_num(_mean_of_known(means, (0, 1))), means)


_BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "window mean": lambda window: np.broadcast_to(_cell_means(window), window.shape),
    "repeated window": lambda window: np.where(np.isfinite(window), window, _cell_means(window)),
}


class Replayed(BaseModel):
    """What one trajectory gave."""

    #: Each window's sums, for the model and for each baseline.
    sums: dict[str, list[scores.WindowSums]]
    #: The inputs that taught nothing, and the targets that could not be scored.
    bad_inputs: int = 0
    blank_targets: int = 0
    #: For the first trajectory: (truth or forecast, kinetic energy or mean u, row, column). None is a masked cell.
    maps: list[list[list[list[float | None]]]] | None = None


class Replay(Evaluator):
    """Each item is one trajectory, or the stretch of it that lies in the split."""

    timed = True

    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        self._recipe, self._store = recipe, store
        self._stream: Stream | None = None
        self._probe_columns = recipe.evaluate.probes(*recipe.grid(store))[1]
        length, runs, conditions = recipe.model.window, store.meta.trajectories, recipe.evaluate.trajectories
        wanted = matching(runs, conditions) if conditions else range(len(store.trajectories))
        self._spans: list[tuple[str, range]] = []
        self.notes: list[str] = []
        for span in store.split(split):
            if (index := store.trajectory_of(span.start)) not in wanted:
                continue
            title = str(runs[index].parameters.get("name", index) if runs else index)
            if any(title == earlier for earlier, _ in self._spans):
                title = f"{title} from frame {span.start}"
            if len(span) >= 2 * length:
                self._spans.append((title, span))
            else:
                self.notes.append(
                    f"Trajectory {title} is not scored: its {len(span)} frames are fewer than two windows."
                )
        if not self._spans:
            problem = f"no run chosen from the {split} split of {store.path} holds two windows."
            raise InputError(" ".join([problem, *self.notes[:3]]))
        self.names = [f"frame-{span.start}" for _, span in self._spans]
        self.frames = [span[length:] for _, span in self._spans]
        self.costs = [len(span) for _, span in self._spans]

    def _windows(self, span: range) -> Iterator[np.ndarray]:
        length = self._recipe.model.window
        for start in span[: len(span) - length + 1 : length]:
            yield self._recipe.read(self._store, self._store.read(start, start + length))

    def score(self, model: "Forecaster", item: int) -> Sums:
        import torch

        from hpc.streaming.live import is_valid

        windows = self._windows(self._spans[item][1])
        window = next(windows)
        if self._stream is None:
            self._stream = model.stream()
            self._stream.step(window)  # the first call builds kernels, which is no part of a step
        stream, scoring, sigma = self._stream, self._recipe.evaluate, self._stream.settings.sigma
        found, maps = Replayed(sums={name: [] for name in ("model", *_BASELINES)}), []
        began = time.perf_counter()
        stream.reset()
        seconds = time.perf_counter() - began
        for truth in windows:
            began = time.perf_counter()
            forecast, *bounds = (x.cpu().numpy() for x in stream.step(window))
            seconds += time.perf_counter() - began
            if is_valid(torch.from_numpy(truth)):
                sums = scores.window_sums(forecast, bounds, truth, scoring, sigma)
                found.sums["model"].append(sums._replace(seconds=seconds))
                for name, baseline in _BASELINES.items():
                    found.sums[name].append(scores.window_sums(baseline(window), None, truth, scoring, sigma))
                if item == 0:
                    maps.append(_maps(forecast, truth))
            else:
                found.blank_targets += 1
            window, seconds = truth, 0.0
        found.bad_inputs = stream.bad_windows
        if maps:
            mean = _mean_of_known(np.array(maps))
            found.maps = np.char.mod("%.4g", mean).astype(float).tolist()  # enough digits for a picture
        return found.model_dump()

    def summarise(self, items: list[Sums]) -> tuple[list[Row], Details]:
        replayed = [Replayed.model_validate(item) for item in items]
        scored = {title: run.sums for (title, _), run in zip(self._spans, replayed, strict=True) if run.sums["model"]}
        if not scored:
            raise InputError(f"every target window chosen from {self._store.path} is blank or constant")
        rows = []
        for name in ("model", *_BASELINES):
            values = scores.from_sums([window for sums in scored.values() for window in sums[name]])
            if name == "model":
                values["bad_inputs"] = sum(run.bad_inputs for run in replayed)
                values["blank_targets"] = sum(run.blank_targets for run in replayed)
            rows.append(Row(labels={"forecast": name}, values={**values}))
        return rows, {
            "trajectories": {
                title: {name: [window._asdict() for window in windows] for name, windows in sums.items()}
                for title, sums in scored.items()
            },
            "scores": {title: scores.from_sums(sums["model"]) for title, sums in scored.items()},
            "maps": replayed[0].maps,
            "mapped": self._spans[0][0],
            "probe_columns": self._probe_columns,
        }


def _maps(forecast: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """One window's share of `Replayed.maps`, with NaN where the truth is missing throughout."""
    known = scores.known_in(truth)
    statistics = (scores.mean_and_energy(np.where(known, x, 0), known) for x in (truth, forecast))
    return np.where(known[..., 0].any(0), [[energy, mean[..., 0]] for mean, energy in statistics], np.nan)
