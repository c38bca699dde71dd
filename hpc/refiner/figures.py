"""The refiner's pictures, from one evaluation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure

from hpc.engine.evaluator import Row

_COLOURS = {"model": "C0", "persistence": "C1", "solver": "C2", "truth": "black"}
_ANIMATED_FROM = 20


def figures(rows: list[Row], details: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """(caption, figure or animation) pairs."""
    curves, channel = details["curves"], details["channels"][0]
    truth, model = (np.array(details["slices"][name], float) for name in ("truth", "model"))
    yield "Error per round, and by wavenumber in the last frame of round 1", _errors(rows, curves)
    yield f"{channel} on the middle plane of the first held-out run", _slices(truth, model, len(curves["truth"]))
    yield "Energy spectra in the last frame of a round", _spectra(curves)
    if "energy" in curves["truth"][0]:
        yield "Energy and divergence over the rollout", _over_time(curves)
    if len(truth) >= _ANIMATED_FROM:
        yield f"{channel} over the whole rollout", _animation(truth, model)


def _shown_rounds(rounds: int) -> list[int]:
    return sorted({0, rounds // 2, rounds - 1})


def _errors(rows: list[Row], curves: dict[str, Any]) -> Figure:
    figure = Figure((11, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for name in (name for name in curves if name != "truth"):
        values = [row.values for row in rows if row.labels["forecast"] == name]
        for axes, key in ((left, "rmse"), (middle, "ssim")):
            axes.plot(
                range(1, len(values) + 1),
                np.array([v[key] for v in values], float),
                ".-",
                color=_COLOURS[name],
                label=name,
            )
            axes.set(xlabel="round", ylabel=key.upper())
            axes.locator_params(axis="x", integer=True)
        k, error = np.array(curves[name][0]["error_spectrum"], float)
        right.loglog(
            k, np.sqrt(error / np.array(curves["truth"][0]["spectrum"][1], float).clip(1e-30)), color=_COLOURS[name]
        )
    left.set_ylim(bottom=0)
    left.legend()
    right.set(xlabel="k", ylabel="relative error")
    return figure


def _slices(truth: np.ndarray, model: np.ndarray, rounds: int) -> Figure:
    shown = _shown_rounds(rounds)
    frames = [(index + 1) * len(truth) // rounds - 1 for index in shown]
    figure = Figure((9.5, 2.7 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), 3, squeeze=False)
    size, error = np.abs(truth).max(), np.abs(np.nan_to_num(model - truth)[frames]).max()
    for row, index, frame in zip(grid, shown, frames, strict=True):
        panels = {
            "truth": (truth[frame], size),
            "forecast": (model[frame], size),
            "error": (model[frame] - truth[frame], error),
        }
        for axes, (name, (plane, limit)) in zip(row, panels.items(), strict=True):
            image = axes.imshow(plane, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower")
            axes.set(title=f"{name}, end of round {index + 1}", xticks=[], yticks=[])
            if name != "truth":
                figure.colorbar(image, ax=axes)
    return figure


def _spectra(curves: dict[str, Any]) -> Figure:
    shown = _shown_rounds(len(curves["truth"]))
    figure = Figure((11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, index in zip(panels, shown, strict=True):
        for name in (name for name in curves if name != "persistence"):
            k, energy = np.array(curves[name][index]["spectrum"], float)
            axes.loglog(
                k,
                np.where(energy > 1e-12, energy, np.nan),
                "-" if name == "truth" else "--",
                color=_COLOURS[name],
                label=name,
            )
        axes.set(title=f"round {index + 1}", xlabel="k")
    panels[0].set_ylabel("E(k)")
    panels[0].legend()
    return figure


def _over_time(curves: dict[str, Any]) -> Figure:
    figure = Figure((11, 3), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("energy", "div_mean"), ("½|u|²", "mean |∇·u|"), strict=True):
        for name in (name for name in curves if name != "persistence"):
            series = np.array([entry[key] for entry in curves[name]], float).ravel()
            axes.plot(np.arange(len(series)) + 1, series, color=_COLOURS[name], label=name)
        axes.set(xlabel="frames ahead", ylabel=label)
    figure.axes[0].legend()
    return figure


def _animation(truth: np.ndarray, model: np.ndarray) -> FuncAnimation:
    figure = Figure((6, 3.2))
    size, panels = np.abs(truth).max(), figure.subplots(1, 2)
    images = [axes.imshow(truth[0], cmap="RdBu_r", vmin=-size, vmax=size, origin="lower") for axes in panels]

    def draw(frame: int) -> list[Any]:
        for axes, image, name, planes in zip(panels, images, ("truth", "forecast"), (truth, model), strict=True):
            image.set_data(planes[frame])
            axes.set(title=f"{name}, frame {frame + 1}", xticks=[], yticks=[])
        return images

    return FuncAnimation(figure, draw, range(0, len(truth), -(-len(truth) // 100)), interval=100)
