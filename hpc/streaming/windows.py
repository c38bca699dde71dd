"""Statistics of windows that have masked cells.

A window is (..., time, row, column, 2). A cell is masked in one of two ways. NaN is a missing value, which counts
nowhere. Exact zeros in both components are RealPDE's mask: no measurement either, but a value that the official scores
ask a forecast to match. So a cell is *known* unless it is NaN, and *measured* unless it is NaN or zero.

Masks here are made by arithmetic, since comparisons and boolean tensors are several times slower on a CPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TIME = -4
#: Keeps a division finite. In working units, where the flow is of order 1, it is the square of less than a rounding.
TINY = 1e-20


def magnitude(window: Tensor) -> Tensor:
    """|u| + |v|, with a last axis of one. It is NaN where either is."""
    u, v = window.abs().split(1, -1)
    return u + v


def known(values: Tensor) -> Tensor:
    """1 for each finite value, and 0 for NaN."""
    return (0 * values + 1).nan_to_num(0.0)


def measured(window: Tensor) -> Tensor:
    """1 where a cell holds a measurement, else 0, with a last axis of one."""
    return magnitude(window).nan_to_num(0.0).sign()


def time_mean(window: Tensor) -> Tensor:
    """Over the known frames, with a time axis of one. It is NaN in a cell that has none."""
    return window.nansum(TIME, keepdim=True) / known(window).sum(TIME, keepdim=True)


def time_variance(window: Tensor) -> Tensor:
    """The population variance about `time_mean`, in its shape. torch's own is several times slower on an outer axis."""
    return time_mean((window - time_mean(window)).square())


def filled(values: Tensor, fallback: Tensor) -> Tensor:
    """`values`, with the finite `fallback` in place of NaN."""
    return torch.addcmul(values.nan_to_num(0.0), 1 - known(values), fallback)


def cell_sums(frames: Tensor) -> Tensor:
    """(..., row, column, 6): each cell's known frames, measured frames, and sums of u, v, u², v² over time.

    Those of several windows add up. `CellStatistics.of` reads them.
    """
    values = frames.nan_to_num(0.0)
    terms = (known(frames[..., :1]), measured(frames), values, values.square())
    return torch.cat([term.sum(TIME) for term in terms], -1)


class CellStatistics(NamedTuple):
    """What the latest windows say of each cell. Each is (..., row, column, 1 or 2), and 0 where nothing was seen."""

    #: The number of known frames, or 1 if there is none.
    frames: Tensor
    #: The share of those that were measured.
    share: Tensor
    #: Over the measured frames.
    mean: Tensor
    variance: Tensor
    #: Over the known frames, and so with the coming and going of masked zeros.
    raw_mean: Tensor
    raw_variance: Tensor

    @classmethod
    def of(cls, sums: Tensor) -> "CellStatistics":
        """From `cell_sums`."""
        present, seen, first, second = sums.split([1, 1, 2, 2], -1)

        def mean_and_variance(count: Tensor) -> tuple[Tensor, Tensor]:
            mean = first / count
            return mean, (second / count - mean.square()).clamp_min(0)

        frames = present.clamp_min(1)
        return cls(frames, seen / frames, *mean_and_variance(seen.clamp_min(1)), *mean_and_variance(frames))


def smooth(field: Tensor, side: float) -> Tensor:
    """The normalised taps (side, 1, side) along both axes of (..., row, column, channel), with mirrored edges."""
    for dim in (-3, -2):
        n = field.shape[dim]
        padded = torch.cat([field.narrow(dim, 1, 1), field, field.narrow(dim, n - 2, 1)], dim)
        field = (field + side * (padded.narrow(dim, 0, n) + padded.narrow(dim, 2, n))) / (1 + 2 * side)
    return field
