"""Per-frame moments in float64, and the statistics of any set of frames merged from them."""

from typing import NamedTuple

import numpy as np

from datastore.format.metadata import Statistics

_BLOCK = 1 << 16


class Moments(NamedTuple):
    """The number of values that are not missing, their mean and their population variance, in arrays of one shape."""

    known: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def merged(self) -> "Moments":
        """The moments of everything along the first axis, taken together."""
        if len(self.known) == 1:
            return Moments(self.known[0], self.mean[0], self.variance[0])
        known = self.known.sum(0)
        weight = self.known / np.maximum(known, 1)
        mean = (weight * self.mean).sum(0)
        return Moments(known, mean, (weight * (self.variance + (self.mean - mean) ** 2)).sum(0))

    def statistics(self) -> Statistics:
        """The statistics of moments that are (frame, channel)."""
        merged = self.merged()
        return Statistics(mean=merged.mean.tolist(), std=np.sqrt(merged.variance).tolist())


def frame_moments(block: np.ndarray) -> Moments:
    """The moments over space, each (frame, channel), of (frame, channel, *space).

    NaN is a missing value, and where all are missing the moments are 0. Infinity gives a mean that is not finite.
    """
    values = block.reshape(block.shape[0] * block.shape[1], -1)
    with np.errstate(invalid="ignore"):
        mean, variance = _row_moments(values)
        known = np.full(len(values), values.shape[1])
        for row in np.flatnonzero(np.isnan(mean)):
            present = values[row][~np.isnan(values[row])]
            known[row] = len(present)
            mean[row : row + 1], variance[row : row + 1] = _row_moments(present[None]) if len(present) else (0, 0)
    return Moments(*(array.reshape(block.shape[:2]) for array in (known, mean, variance)))


def pooled_moments(points: np.ndarray) -> Moments:
    """The moments, each (1, channel), of all of (point, channel) together."""
    return frame_moments(points.T[None])


def _row_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    points = values.shape[1]
    rows = max(1, _BLOCK // points)
    sums = np.zeros((2, len(values)))
    origin = values[:, 0].astype(np.float64)  # measuring from a value of the frame keeps a large offset from cancelling
    for row in range(0, len(values), rows):
        part = slice(row, row + rows)
        for column in range(0, points, _BLOCK):
            deviation = values[part, column : column + _BLOCK].astype(np.float64, order="C")
            deviation -= origin[part, None]
            sums[0, part] += deviation.sum(1)
            sums[1, part] += np.einsum("ij,ij->i", deviation, deviation)
    offset, square = sums / points
    return origin + offset, np.maximum(square - offset**2, 0)
