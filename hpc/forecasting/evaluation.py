"""An evaluation as held-out runs of frames, and the table of their scores. Making and merging one needs no torch."""

from typing import TYPE_CHECKING

import numpy as np

from datastore import InputError, Store
from hpc.engine.evaluator import Details, Evaluator, Row, Sums
from hpc.forecasting.config import ForecastRecipe, check_time_series, forecast_channels

if TYPE_CHECKING:
    from hpc.forecasting.model import Forecaster

#: Each of one forecast's scores in one round, with a first axis over the held-out runs.
Runs = dict[str, np.ndarray]

_BANDS = ("low", "middle", "high")
#: A pictured plane is thinned to about this many points along its longer side.
_PICTURE_SIDE = 64


class Rollouts(Evaluator):
    """Each item is a run of consecutive frames: a history, and the rounds that are forecast from it."""

    def __init__(self, recipe: ForecastRecipe, store: Store, split: str) -> None:
        check_time_series(store)
        self._recipe, self._store = recipe, store
        self._channels = [store.channels[number] for number in forecast_channels(store)]
        horizon, asked = recipe.model.horizon, recipe.evaluate.rounds
        longest = max(map(len, store.split(split)), default=0)
        self._rounds = min(asked, (longest - recipe.lead_in) // horizon)
        if self._rounds < 1:
            raise InputError(
                f"the {split} split of {store.path} has at most {longest} consecutive frames, and one round needs "
                f"{recipe.lead_in + horizon}. Choose another --split, or change the splits with `eddyline data split`."
            )
        if self._rounds < asked:
            self.notes = [f"The {split} split is long enough for {self._rounds} of the {asked} rounds asked for."]
        targets = recipe.first_targets(store, split, self._rounds, recipe.evaluate.stride or horizon).tolist()
        self.names = [f"frame-{target - recipe.model.history}" for target in targets]
        self.frames = [range(target, target + self._rounds * horizon) for target in targets]
        self._plane = recipe.region(store)[-2:]
        self._picture_step = -(-max(cut.stop for cut in self._plane) // _PICTURE_SIDE)

    def score(self, model: "Forecaster", item: int) -> Sums:
        from hpc.forecasting.rollouts import score_run
        from hpc.forecasting.series import Series

        picture_step = self._picture_step if item == 0 else None
        return {"rounds": score_run(model, Series(self._recipe, self._store), self.frames[item], picture_step)}

    def summarise(self, items: list[Sums]) -> tuple[list[Row], Details]:
        rows: list[Row] = []
        curves: dict[str, list[Details]] = {}
        for index in range(self._rounds):
            found = [item["rounds"][index] for item in items]
            # A null in an item is a score that was not finite; as a float it is NaN again.
            forecasts = {
                name: {key: np.array([run[name][key] for run in found], float) for key in found[0][name]}
                for name in ("model", "member", "persistence", "solver", "lagrangian", "truth")
                if name in found[0]
            }
            for name, runs in forecasts.items():
                values = self._values(runs, forecasts["truth"])
                if values:
                    rows.append(Row(labels={"round": index + 1, "forecast": name}, values=values))
                curves.setdefault(name, []).append({key: value.mean(0).tolist() for key, value in runs.items()})
        slices = {name: [s for r in items[0]["rounds"] for s in r["slices"][name]] for name in ("truth", "model")}
        axes = zip(self._store.meta.axes[-2:], self._plane, strict=True)
        plane = {axis.name: axis.points[cut][:: self._picture_step].tolist() for axis, cut in axes}
        return rows, {"curves": curves, "slices": slices, "channels": self._channels, "plane": plane}

    def _values(self, own: Runs, truth: Runs) -> dict[str, int | float | None]:
        values: dict[str, float] = {}
        with np.errstate(all="ignore"):
            if "mse" in own:
                values |= _errors(own, slice(None))
                for index, channel in enumerate(self._channels):
                    one = _errors(own, slice(index, index + 1))
                    values |= {f"{name}.{channel}": value for name, value in one.items()}
            if "crps" in own:
                values["crps"] = _weighted(own["crps"], own["valid"])
                # A ratio in each channel, so that it has no units.
                spread, error = ((own[key] * own["valid"]).sum(0) for key in ("variance", "mse"))
                values["spread_over_error"] = _weighted(np.sqrt(spread / error), error > 0)
            if "energy" in own:
                ours, theirs = own["energy"].sum(1), truth["energy"].sum(1)
                values |= {"div_max": own["div_max"].mean(), "div_mean": own["div_mean"].mean()}
                values["dE_pct"] = 100 * (_weighted(ours / theirs, theirs != 0) - 1)
            if "error_spectrum" in own:
                spectra = own["error_spectrum"][:, 1].mean(0), truth["spectrum"][:, 1].mean(0)
                for name, error, energy in zip(_BANDS, *(np.array_split(s, 3) for s in spectra), strict=True):
                    values[f"band.{name}"] = np.sqrt(error.sum() / energy.sum())
        return {name: float(value) if np.isfinite(value) else None for name, value in values.items()}


def _weighted(values: np.ndarray, weights: np.ndarray) -> float:
    """The weighted mean, in which a value without weight plays no part even if it is NaN."""
    return np.where(weights > 0, values * weights, 0).sum() / weights.sum()


def _errors(runs: Runs, channels: slice) -> dict[str, float]:
    """RMSE and MAE pool all valid cells. Relative L2 is a ratio in each run, as in FlowRefiner's code."""
    part = {key: runs[key][:, channels] for key in ("vrmse", "mse", "mae", "square", "ssim", "valid", "frames")}
    valid = part["valid"]
    relative = np.sqrt((part["mse"] * valid).sum(1) / (part["square"] * valid).sum(1))
    return {
        "vrmse": _weighted(part["vrmse"], part["frames"]),
        "rmse": np.sqrt(_weighted(part["mse"], valid)),
        "mae": _weighted(part["mae"], valid),
        "rel_l2": _weighted(relative, np.sign(valid.sum(1))),
        "ssim": _weighted(part["ssim"], part["frames"]),
    }
