"""Per-frame moments in float64, and the statistics of any set of frames merged from them."""

import numpy as np

_BLOCK = 1 << 16


def frame_moments(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance over space, each (frame, channel), of (frame, channel, *space).

    A frame that holds NaN or infinity gets a non-finite mean.
    """
    values = block.reshape(block.shape[0] * block.shape[1], -1)
    points = values.shape[1]
    rows = max(1, _BLOCK // points)
    sums = np.zeros((2, len(values)))
    origin = values[:, 0].astype(np.float64)  # measuring from a value of the frame keeps a large offset from cancelling
    with np.errstate(invalid="ignore"):
        for row in range(0, len(values), rows):
            part = slice(row, row + rows)
            for column in range(0, points, _BLOCK):
                deviation = values[part, column : column + _BLOCK].astype(np.float64)
                deviation -= origin[part, None]
                sums[0, part] += deviation.sum(1)
                sums[1, part] += np.einsum("ij,ij->i", deviation, deviation)
        offset, square = sums / points
        variance = np.maximum(square - offset**2, 0)
    return (origin + offset).reshape(block.shape[:2]), variance.reshape(block.shape[:2])


def merge(mean: np.ndarray, variance: np.ndarray) -> dict[str, list[float]]:
    """Per-channel mean and population standard deviation over equally sized frames."""
    return {"mean": mean.mean(0).tolist(), "std": np.sqrt(variance.mean(0) + mean.var(0)).tolist()}
