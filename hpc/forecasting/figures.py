"""A forecaster's pictures, from one evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from hpc.engine.evaluator import Details, Row

_COLOURS = {"model": "C0", "persistence": "C1", "solver": "C2", "lagrangian": "C2", "member": "C4", "truth": "black"}
_ANIMATED_FROM, _MOST_ANIMATED = 20, 100
#: A spectrum is drawn down to this share of the truth's peak. Below that it is rounding.
_SPECTRUM_FLOOR = 1e-12


@dataclass(frozen=True)
class _Planes:
    """One channel on one plane, each (frame, y, x), with NaN where it is missing."""

    truth: np.ndarray
    model: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, details: Details) -> "_Planes":
        truth, model = (np.array(details["slices"][name], float) for name in ("truth", "model"))
        plane = details.get("plane") or {"y": range(truth.shape[1]), "x": range(truth.shape[2])}
        return cls(truth, model, np.array(plane["x"]), np.array(plane["y"]))

    @property
    def aspect(self) -> float:
        """A panel's height over its width: the plane's own, within what a page can show."""
        return float(np.clip(np.ptp(self.y) / (np.ptp(self.x) or 1), 0.3, 1.3))

    def limits(self) -> tuple[float, float]:
        """Colour limits around 0, or around the middle for a field that keeps well clear of 0."""
        known = self.truth[np.isfinite(self.truth)]
        low, high = (known.min(), known.max()) if known.size else (0, 0)
        if low > high - low or -high > high - low:
            return low, high
        return -max(-low, high), max(-low, high)

    def draw(self, axes: Axes, plane: np.ndarray, limits: tuple[float, float], title: str) -> QuadMesh:
        axes.set(title=title, xticks=[], yticks=[], box_aspect=self.aspect)
        colours = colormaps["RdBu_r"].with_extremes(bad="0.35")
        return axes.pcolormesh(self.x, self.y, plane, cmap=colours, vmin=limits[0], vmax=limits[1], rasterized=True)


def figures(rows: list[Row], details: Details) -> Iterator[tuple[str, Figure | FuncAnimation]]:
    """(caption, figure or animation) pairs."""
    curves, channel, planes = details["curves"], details["channels"][0], _Planes.of(details)
    has_spectra, has_velocity = "spectrum" in curves["truth"][0], "energy" in curves["truth"][0]
    by_wavenumber = ", and by wavenumber in the last frame of round 1" if has_spectra else ""
    yield f"Error per round{by_wavenumber}", _errors(rows, curves, has_spectra)
    missing = " Missing cells are grey." if np.isnan(planes.truth).any() else ""
    caption = f"{channel} in the first held-out run, on the middle z plane if there is one.{missing}"
    yield caption, _slices(planes, len(curves["truth"]))
    if has_spectra:
        yield f"Spectra of {'the velocity' if has_velocity else channel} in the last frame of a round", _spectra(curves)
    if has_velocity:
        yield "Energy and divergence over the rollout", _over_time(curves)
    if len(planes.truth) >= _ANIMATED_FROM:
        yield f"{channel} over the whole rollout", _animation(planes)


def _shown_rounds(rounds: int) -> list[int]:
    return sorted({0, rounds // 2, rounds - 1})


def _errors(rows: list[Row], curves: Details, has_spectra: bool) -> Figure:
    figure = Figure((11, 3.2), layout="constrained")
    panels = figure.subplots(1, 3 if has_spectra else 2)
    headline = "vrmse" if "vrmse" in rows[0].values else "rmse"  # results of format version 1 have no VRMSE
    for name in (name for name in curves if name != "truth"):
        values = [row.values for row in rows if row.labels["forecast"] == name]
        for axes, key in zip(panels, (headline, "ssim"), strict=False):
            series = np.array([entry[key] for entry in values], float)
            axes.plot(np.arange(len(series)) + 1, series, ".-", color=_COLOURS[name], label=name)
            axes.set(xlabel="round", ylabel=key.upper())
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if has_spectra:
            k, error = np.array(curves[name][0]["error_spectrum"], float)
            energy = _above_floor(curves["truth"][0], curves["truth"][0])
            panels[2].loglog(k, np.sqrt(error / energy), color=_COLOURS[name])
            panels[2].set(xlabel="k", ylabel="relative error")
            _label_few_wavenumbers(panels[2], k)
    panels[0].set_ylim(bottom=0)
    panels[0].legend()
    return figure


def _above_floor(entry: Details, truth: Details) -> np.ndarray:
    energy, true_energy = (np.array(scores["spectrum"][1], float) for scores in (entry, truth))
    return np.where(energy > _SPECTRUM_FLOOR * true_energy.max(initial=0), energy, np.nan)


def _label_few_wavenumbers(axes: Axes, k: np.ndarray) -> None:
    """Labels the doublings of the first wavenumber, since matplotlib's own labels collide over one decade."""
    ticks = k[2 ** np.arange(len(k).bit_length()) - 1]
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())


def _slices(planes: _Planes, rounds: int) -> Figure:
    shown = _shown_rounds(rounds)
    frames = [(index + 1) * len(planes.truth) // rounds - 1 for index in shown]
    figure = Figure((11, (3 * planes.aspect + 0.4) * len(shown)), layout="constrained")
    errors = planes.model[frames] - planes.truth[frames]
    largest = np.abs(errors[np.isfinite(errors)]).max(initial=0)
    grid = figure.subplots(len(shown), 3, squeeze=False)
    for (left, middle, right), index, frame, error in zip(grid, shown, frames, errors, strict=True):
        when = f"end of round {index + 1}"
        planes.draw(left, planes.truth[frame], planes.limits(), f"truth, {when}")
        figure.colorbar(planes.draw(middle, planes.model[frame], planes.limits(), f"forecast, {when}"), ax=middle)
        figure.colorbar(planes.draw(right, error, (-largest, largest), f"error, {when}"), ax=right)
    return figure


def _spectra(curves: Details) -> Figure:
    shown = _shown_rounds(len(curves["truth"]))
    figure = Figure((11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, index in zip(panels, shown, strict=True):
        truth = curves["truth"][index]
        k = np.array(truth["spectrum"][0], float)
        for name in (name for name in curves if name != "persistence"):
            style = "-" if name == "truth" else "--"
            axes.loglog(k, _above_floor(curves[name][index], truth), style, color=_COLOURS[name], label=name)
        axes.set(title=f"round {index + 1}", xlabel="k")
        _label_few_wavenumbers(axes, k)
    panels[0].set_ylabel("E(k)")
    panels[0].legend()
    return figure


def _over_time(curves: Details) -> Figure:
    figure = Figure((11, 3), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("energy", "div_mean"), ("½|u|²", "mean |∇·u|"), strict=True):
        for name in (name for name in curves if name != "persistence"):
            series = np.array([entry[key] for entry in curves[name]], float).ravel()
            axes.plot(np.arange(len(series)) + 1, series, color=_COLOURS[name], label=name)
        axes.set(xlabel="frames ahead", ylabel=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    figure.axes[0].legend()
    return figure


def _animation(planes: _Planes) -> FuncAnimation:
    figure = Figure((6, 2.8 * planes.aspect + 0.6))
    series = {"truth": planes.truth, "forecast": planes.model}
    meshes = [planes.draw(axes, planes.truth[0], planes.limits(), "") for axes in figure.subplots(1, 2)]

    def draw(frame: int) -> list[QuadMesh]:
        for axes, mesh, (name, frames) in zip(figure.axes, meshes, series.items(), strict=True):
            mesh.set_array(frames[frame])
            axes.set_title(f"{name}, frame {frame + 1}")
        return meshes

    count = len(planes.truth)
    return FuncAnimation(figure, draw, range(0, count, -(-count // _MOST_ANIMATED)), interval=100)
