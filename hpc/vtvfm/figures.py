"""Pictures of samples and their spectra."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from datastore.plot import tile
from hpc.engine.evaluator import Details


def _grid(samples: np.ndarray, limit: float | None = None) -> np.ndarray:
    """Images as they are, and fields on a diverging scale with a gap between them: (y, x, 3) of uint8."""
    columns = max(8, round(len(samples) ** 0.5))
    if samples.dtype == np.uint8:
        return tile(samples if samples.shape[1] == 3 else samples[:, [0, 0, 0]], columns)
    scaled = samples[:, :1] / (limit or np.abs(samples).max() or 1) / 2 + 0.5
    spaced = np.pad(scaled, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    return colormaps["RdBu_r"].with_extremes(bad="white")(tile(spaced, columns)[..., 0], bytes=True)[..., :3]


def _scatter(axes: Axes, points: np.ndarray) -> None:
    if points.shape[1] == 1:
        axes.hist(points[:, 0], 60)
    else:
        axes.scatter(points[:, 0], points[:, 1], s=2, linewidths=0)


def picture(samples: np.ndarray, comment: str = "", zoom: int = 1) -> bytes:
    """A PNG of (sample, channel, *space): a scatter of points, or a grid with `zoom` pixels for each cell."""
    file = io.BytesIO()
    if samples.ndim == 2:
        figure = Figure((5, 5), layout="constrained")
        _scatter(figure.subplots(), samples)
        figure.savefig(file, format="png", dpi=110, metadata={"Comment": comment})
    else:
        grid, about = Image.fromarray(_grid(samples)), PngImagePlugin.PngInfo()
        about.add_text("Comment", comment)
        grid.resize((zoom * grid.width, zoom * grid.height), Image.Resampling.NEAREST).save(file, "png", pnginfo=about)
    return file.getvalue()


def pictures(samples: np.ndarray, comment: str) -> dict[str, bytes]:
    """PNG files by what each adds to the name. A grid comes at 1× and at 4×."""
    if samples.ndim == 2:
        return {"": picture(samples, comment)}
    return {"": picture(samples, comment), "@4x": picture(samples, comment, zoom=4)}


def figures(details: Details) -> Iterator[tuple[str, Figure]]:
    """Captions and figures: the samples beside the truth, and for fields their spectra."""
    sets = {
        name: np.array(v, np.uint8 if details["kind"] == "images" else float) for name, v in details["samples"].items()
    }
    points = details["kind"] == "points"
    columns = min(len(sets), 4 if points else 2)
    rows = math.ceil(len(sets) / columns)
    figure = Figure((11, (min(4.5, 11 / columns) if points else 3.1) * rows), layout="constrained")
    limit = max(np.abs(samples).max() for samples in sets.values())
    for index, (name, samples) in enumerate(sets.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=name)
        if points:
            _scatter(axes, samples)
            if index > 1:
                axes.sharex(figure.axes[0])
                axes.sharey(figure.axes[0])
        else:
            axes.imshow(_grid(samples, limit), interpolation="nearest")
            axes.set_axis_off()
    yield "Samples", figure
    if details["spectra"]:
        figure = Figure((6.5, 3.8), layout="constrained")
        axes, truth = figure.subplots(), details["spectra"]["truth"]
        for name, power in details["spectra"].items():
            style: Any = {"color": "black", "lw": 2, "zorder": 1} if name == "truth" else {"ls": "--"}
            axes.loglog(np.arange(len(power)) + 1, power, label=name, **style)
        axes.set(
            xlabel="wavenumber",
            ylabel="power of the standardised field",
            ylim=(max(min(truth) / 10, 1e-7 * max(truth)), None),
        )
        axes.legend()
        yield "Radially averaged power spectra", figure
