"""Optimal interpolation: the likeliest divergence-free flow on a finer grid, given its values at the stored points.

A stored mode is the sum of its own wavenumber and of the higher ones that alias onto it. Each of those gets the share
that a turbulent spectrum and the absence of divergence give it, so even the divergence of a strided frame says
something about the scales between its points. An axis that does not wrap is extended by cells of which nothing is
known, and they get the likeliest values too.
"""

import itertools
import math
from functools import lru_cache

import torch
from torch import Tensor

from datastore.physics.navier_stokes import LargeEddies
from hpc.forecasting.grid import spectral_grid
from hpc.forecasting.prior import FINER

#: A mode's variance is flat up to this share of the stored Nyquist wavenumber, and then falls with this power.
_FLAT_UP_TO, _SLOPE = 1 / 8, 5
#: What no mode explains: this share of the variance at the solver's cutoff, and this share of the stored mode's own.
_NOISE, _RELATIVE_NOISE = 0.2, 3e-3
#: An open axis is extended by a third, but by no fewer and no more cells than these.
_FEWEST_CELLS, _MOST_CELLS = 4, 16
#: Lengths that are multiples of this are quick to transform.
_FFT_MULTIPLE = 4


def extended_shape(shape: tuple[int, ...], periodic: tuple[bool, ...]) -> tuple[int, ...]:
    """The periodic box that holds a grid, whose points come first along each axis."""
    longer = [n + min(_MOST_CELLS, max(_FEWEST_CELLS, n // 3)) for n in shape]
    rounded = [_FFT_MULTIPLE * math.ceil(n / _FFT_MULTIPLE) for n in longer]
    return tuple(n if wraps else more for n, more, wraps in zip(shape, rounded, periodic, strict=True))


class Interpolator:
    """Between the solver's modes and what is observed: the velocity, or with `vorticity` its curl in two dimensions."""

    def __init__(
        self,
        shape: tuple[int, ...],
        periodic: tuple[bool, ...],
        spacing: tuple[float, ...],
        vorticity: bool,
        device: torch.device,
    ) -> None:
        self._shape, self._extended, self._vorticity = shape, extended_shape(shape, periodic), vorticity
        self.box = spectral_grid(tuple(FINER * n for n in self._extended), tuple(h / FINER for h in spacing), device)
        self._flat_up_to = _FLAT_UP_TO * math.pi / max(spacing)
        self._variance = self._variance_at(self.box.k2) * (LargeEddies.share_of_cutoff(self.box) < 1)
        self._precision = self._inverse_covariance(spacing).to(device)

    def sampled(self, fields: Tensor) -> Tensor:
        """(channel, *fine space) at the stored points."""
        return fields[:, *(slice(0, FINER * n, FINER) for n in self._shape)]

    def observed(self, modes: Tensor) -> Tensor:
        """(observed, *space): what a frame would show of the solver's modes."""
        return self.sampled(self.box.inverse(self.box.curl(modes) if self._vorticity else modes))

    def modes(self, observed: Tensor, iterations: int) -> Tensor:
        """The solver's modes for (observed, *space). The cells beyond an open axis take `iterations` to find."""
        box = self.box
        whole = observed if self._extended == self._shape else self._continued(observed, iterations)
        weights = (self._precision * torch.fft.fftn(whole, dim=box.dims, norm="forward")).sum(1)
        # Every alias of a stored mode gets its weight, times its own variance.
        aliases = weights.tile([FINER] * len(box.dims))[..., : box.k2.shape[-1]] * self._variance
        if self._vorticity:
            return torch.cat([box.gradient[1] * aliases, -box.gradient[0] * aliases])
        return box.project(aliases)

    def _variance_at(self, k2: Tensor) -> Tensor:
        return (1 + k2 / self._flat_up_to**2) ** (-_SLOPE / 2)

    def _inverse_covariance(self, spacing: tuple[float, ...]) -> Tensor:
        """(observed, observed, *stored modes), in the layout of a complex FFT."""
        dims, count = len(spacing), 1 if self._vorticity else len(spacing)
        cycles = torch.stack(torch.meshgrid(*map(torch.fft.fftfreq, self._extended), indexing="ij"), -1).double()
        identity, covariance = torch.eye(count), torch.zeros(*self._extended, count, count, dtype=torch.float64)
        for shifts in itertools.product((0, 1), repeat=dims):
            alias = cycles - torch.tensor(shifts) * torch.where(cycles < 0, -1, 1)  # in cycles per stored cell
            k = (2 * math.pi * alias / torch.tensor(spacing)).flip(-1)[..., None]
            k2 = k.square().sum(-2, keepdim=True)
            kept = (alias.norm(dim=-1) < LargeEddies.CUTOFF * FINER / 2)[..., None, None]
            seen = k2 if self._vorticity else identity - k * k.mT / k2.clamp_min(1e-30)
            covariance += seen * (self._variance_at(k2) * kept)
        cutoff2 = torch.tensor(LargeEddies.CUTOFF * FINER * math.pi / max(spacing)) ** 2
        noise = _NOISE * self._variance_at(cutoff2) * (cutoff2 if self._vorticity else 1)
        trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        inverse = torch.linalg.inv(covariance + identity * (noise + _RELATIVE_NOISE * trace))
        return inverse.movedim((-2, -1), (0, 1)).to(torch.complex64).contiguous()

    def _continued(self, observed: Tensor, iterations: int) -> Tensor:
        """Fills the extended box, by conjugate gradients on the unknown cells. float32 would stall them."""
        dims, known = self.box.dims, (slice(None), *map(slice, self._shape))
        precision = self._precision.real[..., : self._extended[-1] // 2 + 1].double()[..., None]

        def slope(field: Tensor) -> Tensor:
            parts = torch.view_as_real(torch.fft.rfftn(field, dim=dims))
            weighted = precision[:, 0] * parts[0]
            for component in range(1, len(parts)):
                weighted.addcmul_(precision[:, component], parts[component])
            result = torch.fft.irfftn(torch.view_as_complex(weighted.contiguous()), self._extended, dim=dims)
            result[known] = 0
            return result

        whole = observed.new_zeros(len(observed), *self._extended, dtype=torch.float64)
        whole[known] = observed
        direction = residual = -slope(whole)
        size, tiny = residual.square().sum(), torch.finfo(torch.float64).tiny
        for _ in range(iterations):
            change = slope(direction)
            step = size / ((direction * change).sum() + tiny)
            whole, residual = whole.addcmul_(step, direction), residual.addcmul(step, change, value=-1)
            before, size = size, residual.square().sum()
            direction = residual.addcmul(size / (before + tiny), direction)
        return whole.float()


#: The interpolator of a grid, made once.
interpolator = lru_cache(maxsize=2)(Interpolator)
