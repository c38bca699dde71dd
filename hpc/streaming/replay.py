"""Replays whole trajectories through a live forecaster, beside two trivial ones."""

import time
from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.format.splits import matching
from hpc.engine.evaluator import Evaluator, Row, Sums
from hpc.streaming import scores
from hpc.streaming.config import Config

_BASELINES = {
    "window mean": lambda window: np.broadcast_to(window.mean(0), window.shape),
    "repeated window": lambda window: window,
}


class Replay(Evaluator):
    """Each item is one trajectory, or the stretch of it that lies in the split."""

    timed = True

    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        self._recipe, self._store, self._stream = recipe, store, None
        recipe.evaluate.probes(*recipe.grid(store))
        length, described = recipe.model.window, store.attrs["trajectories"]
        wanted = (
            matching(described, recipe.evaluate.trajectories) if recipe.evaluate.trajectories else range(len(described))
        )
        spans = [(i, span) for span in store.split(split) for i in wanted if span.start in store.trajectories[i]]
        titles = {i: str(described[i].get("name", i)) for i, _ in spans}
        self.notes = [
            f"Trajectory {titles[i]} is not scored: its {len(s)} frames are fewer than two windows."
            for i, s in spans
            if len(s) < 2 * length
        ]
        self._spans = [(titles[i], span) for i, span in spans if len(span) >= 2 * length]
        if not self._spans:
            raise InputError(
                " ".join([f"no run chosen from the {split} split of {store.path} holds two windows.", *self.notes[:3]])
            )
        self.names = [f"frame-{span.start}" for _, span in self._spans]
        self.frames = [span[length:] for _, span in self._spans]
        self.costs = [len(span) for _, span in self._spans]

    def score(self, model: Any, item: int) -> Sums:
        import torch

        from hpc.streaming.live import is_sound

        recipe, length, span = self._recipe, self._recipe.model.window, self._spans[item][1]
        windows = (
            recipe.read(self._store, self._store.read(start, start + length))
            for start in span[: len(span) - length + 1 : length]
        )
        window, sums = next(windows), {name: list[dict[str, float]]() for name in ("model", *_BASELINES)}
        if self._stream is None:
            self._stream = model.stream()
            self._stream.step(window)  # the first call builds kernels, which is no part of a step
        stream: Any = self._stream
        began, maps, blank = time.perf_counter(), [], 0
        stream.reset()
        seconds = time.perf_counter() - began
        for truth in windows:
            began = time.perf_counter()
            forecast, *bounds = (x.cpu().numpy() for x in stream.step(window))
            seconds += time.perf_counter() - began
            if is_sound(torch.from_numpy(truth)):
                sums["model"].append(
                    scores.window_sums(forecast, bounds, truth, recipe.evaluate) | {"seconds": seconds}
                )
                for name, baseline in _BASELINES.items():
                    sums[name].append(scores.window_sums(baseline(window), None, truth, recipe.evaluate))
                if item == 0:
                    maps.append([[scores.energy(x), x.mean(0)[..., 0]] for x in (truth, forecast)])
            else:
                blank += 1
            window, seconds = truth, 0.0
        record = {"sums": sums, "bad_inputs": stream.bad_windows, "blank_targets": blank}
        return record | ({"maps": np.char.mod("%.4g", np.mean(maps, 0)).astype(float).tolist()} if maps else {})

    def summarise(self, records: list[Sums]) -> tuple[list[Row], dict[str, Any]]:
        if not any(record["sums"]["model"] for record in records):
            raise InputError(f"every target window chosen from {self._store.path} is blank or constant")
        rows: list[Row] = []
        for name in records[0]["sums"]:
            values = scores.from_sums([window for record in records for window in record["sums"][name]])
            if name == "model":
                values |= {key: sum(record[key] for record in records) for key in ("bad_inputs", "blank_targets")}
            rows.append(Row(labels={"forecast": name}, values={**values}))
        each = {
            title: record["sums"]
            for (title, _), record in zip(self._spans, records, strict=True)
            if record["sums"]["model"]
        }
        details = {
            "trajectories": each,
            "scores": {title: scores.from_sums(sums["model"]) for title, sums in each.items()},
        }
        probes = self._recipe.evaluate.probes(*self._recipe.grid(self._store))[1]
        return rows, details | {"maps": records[0].get("maps"), "mapped": self._spans[0][0], "probe_columns": probes}
