"""Pictures of a replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpc.engine.evaluator import Details, Row


def _by_window(trajectories: dict[str, Any], name: str, top: str, bottom: str) -> list[float]:
    """The ratio of two sums over all trajectories, at each window since their starts."""
    runs = [sums[name] for sums in trajectories.values()]
    columns = ([run[i] for run in runs if i < len(run)] for i in range(max(map(len, runs))))
    return [sum(w[top] for w in column) / max(sum(w[bottom] for w in column), 1) for column in columns]


def figures(rows: list[Row], details: Details) -> Iterator[tuple[str, Figure]]:
    """Captions and figures: the errors window by window, a map of kinetic energy, and profiles of the mean."""
    trajectories, figure = details["trajectories"], Figure((11, 3), layout="constrained")
    panels = {
        "relative L2 error": ("e1", "windows"),
        "relative TKE error": ("e2", "windows"),
        "coverage": ("covered", "elements"),
    }
    for axes, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name in (str(row.labels["forecast"]) for row in rows):
            series = _by_window(trajectories, name, *keys)
            axes.plot(range(1, len(series) + 1), series, ".-", label=name)
        axes.set(title=title, xlabel="window", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
    figure.axes[0].legend()
    yield "Error and coverage as a trajectory goes on", figure
    if not details["maps"]:
        return
    (true_energy, true_mean), (energy, mean) = np.array(details["maps"], float)
    figure = Figure((11, 2.9), layout="constrained")
    for axes, name, field in zip(figure.subplots(1, 2), ("truth", "forecast"), (true_energy, energy), strict=True):
        image = axes.imshow(field, origin="lower", vmin=0, vmax=np.nanmax(true_energy), cmap="magma")
        axes.set(title=name, xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, shrink=0.9)
    yield f"Turbulent kinetic energy within a window, averaged over trajectory {details['mapped']}", figure
    figure = Figure((11, 2.9), layout="constrained")
    columns = details["probe_columns"]
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True, squeeze=False)[0], columns, strict=True):
        axes.plot(true_mean[:, column], range(len(mean)), "k", label="truth")
        axes.plot(mean[:, column], range(len(mean)), "--", label="forecast")
        axes.set(title=f"column {column}", xlabel="mean u")
    figure.axes[0].set_ylabel("row")
    figure.axes[0].legend()
    yield "Profiles of the mean velocity at the probes", figure
