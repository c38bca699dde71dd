"""Rollouts on held-out runs of frames, scored beside persistence, the bare solver and the truth itself."""

from typing import Any

import numpy as np

from datastore import InputError, Store
from hpc.engine.evaluator import Evaluator, Row, Sums
from hpc.engine.randomness import generator
from hpc.refiner.config import Config

_SLICE_SIDE = 64
_BANDS = ("low", "middle", "high")


class Rollouts(Evaluator):
    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        self._recipe, self._store, self.notes = recipe, store, list[str]()
        network, asked = recipe.model, recipe.evaluate.rounds
        longest = max(map(len, store.split(split)), default=0)
        self._rounds = min(asked, (longest - network.history) // network.horizon)
        if self._rounds < 1:
            raise InputError(
                f"the {split} split of {store.path} has at most {longest} consecutive frames, and one round needs "
                f"{recipe.window(1)}. Choose another --split, or change the splits with `eddyline data split`."
            )
        if self._rounds < asked:
            self.notes.append(f"The {split} split is long enough for {self._rounds} of the {asked} rounds asked for.")
        length = recipe.window(self._rounds)
        self._starts = store.windows(split, length, recipe.evaluate.stride or network.horizon).tolist()
        self.names = [f"frame-{start}" for start in self._starts]
        self.frames = [range(start + network.history, start + length) for start in self._starts]

    def score(self, model: Any, item: int) -> Sums:
        """Holds one round at a time, however many there are."""
        from hpc.refiner import metrics

        store, start, region = self._store, self._starts[item], self._recipe.region(self._store)
        grid = (model.velocity, store.spacing, store.periodic)
        history = model.tensor(store.read(start, start + model.history, region))
        forecasts = model.rollout(history[None], generator(self._recipe.evaluate.seed, "evaluation", start))
        solved, solvers = history[-1:], model.solvers(1)
        rounds = []
        for first in self.frames[item][:: model.horizon]:
            truth = model.tensor(store.read(first, first + model.horizon, region))
            entries = {"model": next(forecasts)[0], "persistence": history[-1].expand_as(truth)}
            if model.has_prior:
                entries["solver"] = solved = model.physical(model.solved(model.standardise(solved[-1:]), solvers)[0])
            record = {"truth": metrics.flow_sums(truth, *grid) | {"spectrum": metrics.spectrum(truth[-1], *grid)}}
            for name, frames in entries.items():
                record[name] = metrics.error_sums(frames, truth, store.periodic) | metrics.flow_sums(frames, *grid)
                record[name]["spectrum"] = metrics.spectrum(frames[-1], *grid)
                record[name]["error_spectrum"] = metrics.spectrum(frames[-1] - truth[-1], *grid)
            if item == 0:
                record["slices"] = {"truth": _slices(truth), "model": _slices(entries["model"])}
            rounds.append(record)
        return {"rounds": rounds}

    def summarise(self, records: list[Sums]) -> tuple[list[Row], dict[str, Any]]:
        rows: list[Row] = []
        curves: dict[str, list[dict[str, Any]]] = {}
        for index in range(self._rounds):
            found = [record["rounds"][index] for record in records]
            # A null in a record is a score that was not finite; as a float it is NaN again.
            means = {
                name: {key: np.array([run[name][key] for run in found], float).mean(0) for key in found[-1][name]}
                for name in found[0]
                if name != "slices"
            }
            for name in sorted(means, key=lambda name: name == "truth"):
                values = self._values(means[name], means["truth"])
                rows.append(Row(labels={"round": index + 1, "forecast": name}, values=values))
                curves.setdefault(name, []).append({key: value.tolist() for key, value in means[name].items()})
        slices = {name: [s for r in records[0]["rounds"] for s in r["slices"][name]] for name in ("truth", "model")}
        return rows, {"curves": curves, "slices": slices, "channels": self._store.channels}

    def _values(self, own: dict[str, np.ndarray], truth: dict[str, np.ndarray]) -> dict[str, float | None]:
        values: dict[str, Any] = {}
        with np.errstate(all="ignore"):
            parts = {"": slice(None)} | {f".{name}": slice(i, i + 1) for i, name in enumerate(self._store.channels)}
            for suffix, part in parts.items() if "mse" in own else ():
                mse, mae, square, ssim = (own[key][part].mean() for key in ("mse", "mae", "square", "ssim"))
                scores = {"rmse": np.sqrt(mse), "mae": mae, "rel_l2": np.sqrt(mse / square), "ssim": ssim}
                values |= {name + suffix: score for name, score in scores.items()}
            if "energy" in own:
                values |= {"div_max": own["div_max"].mean(), "div_mean": own["div_mean"].mean()}
                values["dE_pct"] = 100 * (own["energy"].mean() / truth["energy"].mean() - 1)
            if "mse" in own:
                bands = (np.array_split(spectrum[1], 3) for spectrum in (own["error_spectrum"], truth["spectrum"]))
                values |= {
                    f"band.{name}": np.sqrt(e.sum() / t.sum()) for name, e, t in zip(_BANDS, *bands, strict=True)
                }
        return {name: float(value) for name, value in values.items()}


def _slices(frames: Any) -> list[Any]:
    """The first channel on the middle z plane of each frame, thinned and rounded for a picture."""
    step = -(-max(frames.shape[-2:]) // _SLICE_SIDE)
    planes = frames[:, 0, frames.shape[2] // 2, ::step, ::step].cpu().double().numpy()
    return [[[float(f"{value:.4g}") for value in row] for row in plane] for plane in planes.tolist()]
