"""Distances between samples and the truth."""

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

#: Shells below this share of the truth's peak hold only rounding error, and are left out of the PSD score.
_PSD_FLOOR = 1e-4
#: The random directions of the sliced distance. With this many, their choice moves it by a few per cent.
_DIRECTIONS = 128


def wasserstein(a: np.ndarray, b: np.ndarray) -> float:
    """W2 between two point sets of (point, column), in the columns' units, by exact optimal transport."""
    import ot

    return float(np.sqrt(ot.emd2([], [], cdist(a, b, "sqeuclidean"), numItermax=10**9)))


def sliced_wasserstein(a: np.ndarray, b: np.ndarray) -> float:
    """† The root mean square of W2 between the projections of two point sets, over fixed random directions."""
    import ot

    return float(ot.sliced_wasserstein_distance(a, b, n_projections=_DIRECTIONS, seed=0))


def mmd(samples: np.ndarray, truth: np.ndarray) -> float:
    """† The unbiased estimate of MMD², with an RBF kernel as wide as the truth's median distance. It may be < 0."""
    n, both = len(samples), np.concatenate([samples, truth])
    squared = squareform(pdist(both.reshape(len(both), -1), "sqeuclidean"))
    own = [block[~np.eye(len(block), dtype=bool)] for block in (squared[:n, :n], squared[n:, n:])]
    width = 2 * np.median(own[1]) or 1
    return float(sum(np.exp(-block / width).mean() for block in own) - 2 * np.exp(-squared[:n, n:] / width).mean())


def power_spectrum(fields: np.ndarray) -> np.ndarray:
    """The mean power of (n, channel, y, x) in each whole shell from 1 up, averaged around the shell."""
    power = (np.abs(np.fft.fft2(fields, norm="forward")) ** 2).mean((0, 1))
    side = min(power.shape)
    wavenumbers = np.meshgrid(*(np.fft.fftfreq(n) * side for n in power.shape), indexing="ij")
    shell = np.hypot(*wavenumbers).round().astype(int).ravel()
    return (np.bincount(shell, power.ravel()) / np.bincount(shell).clip(1))[1 : side // 2 + 1]


def spectrum_gap(power: np.ndarray, truth: np.ndarray) -> float:
    """† PSD log-L2: the root mean square gap between the base-10 logarithms."""
    kept = truth > _PSD_FLOOR * truth.max()
    return float(np.sqrt(np.mean(np.log10(power[kept] / truth[kept]) ** 2)))


def gradient_energy(fields: np.ndarray) -> float:
    """The mean |∇x|², from differences between neighbours."""
    return float(sum(np.square(np.diff(fields, axis=axis)).mean() for axis in (-2, -1)))


def frechet(mean_a: np.ndarray, cov_a: np.ndarray, mean_b: np.ndarray, cov_b: np.ndarray) -> float:
    """|μa - μb|² + tr(Σa + Σb - 2(Σa Σb)^½), through symmetric eigenproblems, which stay real when Σ is singular."""
    values, vectors = np.linalg.eigh(cov_b)
    root = vectors * np.sqrt(values.clip(0))
    cross = np.sqrt(np.linalg.eigvalsh(root.T @ cov_a @ root).clip(0)).sum()
    return float(np.square(mean_a - mean_b).sum() + np.trace(cov_a) + np.trace(cov_b) - 2 * cross)
