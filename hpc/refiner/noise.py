"""Noise priors: zero mean, unit variance, and a chosen shell spectrum E(k)."""

import math

import torch
from torch import Tensor

from datastore.physics.spectral import SpectralGrid
from hpc.refiner.config import Refinement


def colour(white: Tensor, refine: Refinement, box: SpectralGrid, fitted: Tensor | None, velocity: list[int]) -> Tensor:
    """Shapes white noise, (..., channel, *space), so that its shells have the energy E(k).

    `fitted` is (2, shells): wavenumbers and the training data's E at them. If the noise is to be divergence-free,
    the `velocity` channels, along x, y[, z], are projected and scaled by one factor, and the others stay white.
    """
    dims = len(box.shape)
    k = (box.k.square().sum(0) if refine.nyquist_as_zero else box.k2).sqrt()
    amplitude = torch.where(k > 0, (_spectrum(k, refine, fitted) / k ** (dims - 1)).sqrt(), 0)
    if refine.divergence_free and not refine.nyquist_as_zero:
        # A Nyquist mode has no sign, so it has no direction to be projected against.
        for axis, n in enumerate(box.shape):
            if n % 2 == 0:
                amplitude.select(axis, n // 2).zero_()
    amplitude /= ((amplitude.square() * box.multiplicity).sum() / math.prod(box.shape)).sqrt()
    if not refine.divergence_free:
        return box.inverse(box.forward(white) * amplitude)
    channels = list(white.unbind(-dims - 1))
    modes = box.project(box.forward(torch.stack([channels[c] for c in velocity], -dims - 1)) * amplitude)
    projected = box.inverse(modes) * math.sqrt(dims / (dims - 1))  # projection removes one of the directions
    for channel, component in zip(velocity, projected.unbind(-dims - 1), strict=True):
        channels[channel] = component
    return torch.stack(channels, -dims - 1)


def _spectrum(k: Tensor, refine: Refinement, fitted: Tensor | None) -> Tensor:
    if refine.noise == "white":
        return k ** (k.ndim - 1)
    if refine.noise == "von_karman":
        return k**4 / (1 + (k / refine.k0).square()) ** (17 / 6)
    if refine.noise == "power" and refine.beta is not None:
        return (k / k.max()) ** -refine.beta
    assert fitted is not None
    if refine.noise == "data":
        return fitted[1][(k / fitted[0, 0]).round().long().clamp(1, fitted.shape[1]) - 1]
    x, y = (values - values.mean() for values in fitted.clamp_min(1e-30).log())
    return (k / k.max()) ** ((x * y).sum() / x.square().sum())
