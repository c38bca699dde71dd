"""Noise priors: zero mean, unit variance, and a chosen shell spectrum E(k)."""

import torch
from torch import Tensor

from datastore.physics.spectral import SpectralGrid
from hpc.refiner.config import Refinement


def colour(white: Tensor, refine: Refinement, box: SpectralGrid, fitted: Tensor | None, velocity: list[int]) -> Tensor:
    """Shapes white noise, (..., channel, z, y, x), by the per-mode amplitude sqrt(E(k))/k.

    `fitted` is (2, shells): wavenumbers and the training data's E at them. `velocity` indexes u, v and w. If the noise
    is to be divergence-free, those three are projected and scaled by one factor, and other channels stay white.
    """
    k = box.k2.sqrt()
    amplitude = torch.where(k > 0, (_spectrum(k, refine, fitted) * box.inverse_k2).sqrt(), 0)
    if refine.divergence_free:
        # A Nyquist mode has no sign, so it has no direction to be projected against.
        for axis, n in enumerate(box.shape):
            if n % 2 == 0:
                amplitude.select(axis, n // 2).zero_()
    amplitude /= ((amplitude.square() * box.multiplicity).sum() / white.shape[-3:].numel()).sqrt()
    if not refine.divergence_free:
        return box.inverse(box.forward(white) * amplitude)
    noise = white.clone()
    modes = box.project(box.forward(white[..., velocity, :, :, :]) * amplitude)
    noise[..., velocity, :, :, :] = box.inverse(modes) * 1.5**0.5  # projection keeps two of three directions
    return noise


def _spectrum(k: Tensor, refine: Refinement, fitted: Tensor | None) -> Tensor:
    if refine.noise == "white":
        return k.square()
    if refine.noise == "von_karman":
        return k**4 / (1 + (k / refine.k0).square()) ** (17 / 6)
    if refine.noise == "power" and refine.beta is not None:
        return k**-refine.beta
    assert fitted is not None
    if refine.noise == "data":
        return fitted[1][(k / fitted[0, 0]).round().long().clamp(1, fitted.shape[1]) - 1]
    x, y = (values - values.mean() for values in fitted.clamp_min(1e-30).log())
    return k ** ((x * y).sum() / x.square().sum())
