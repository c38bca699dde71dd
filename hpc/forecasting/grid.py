"""Derivatives and spectra on a store's grid, which may be stretched, walled or periodic along each axis."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from datastore.format.metadata import Axis
from datastore.physics import spectral


class Grid:
    """The space axes of fields shaped (..., *space), in a store's order. Vector components are along x, y[, z]."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.dims = len(axes)
        self.shape = tuple(axis.size for axis in axes)
        self.spacing = tuple(axis.spacing for axis in axes)
        self.periodic = tuple(axis.periodic for axis in axes)
        self.stretched = tuple(axis.stretched for axis in axes)
        #: -1 for an axis whose coordinates fall, and otherwise 1.
        self.directions = tuple(-1 if axis.points[-1] < axis.points[0] else 1 for axis in axes)

    def resized(self, shape: Sequence[int], periodic: Sequence[bool] | None = None) -> "Grid":
        """The grid of the first `shape` points. An axis whose size changes wraps only if `periodic` says so."""
        axes = []
        for index, (axis, size) in enumerate(zip(self.axes, shape, strict=True)):
            changes = {"size": size, "periodic": periodic[index] if periodic else axis.periodic and size == axis.size}
            if size != axis.size:
                known = axis.coordinates[:size] if axis.coordinates and size < axis.size else None
                axis = axis.model_copy(update={"coordinates": known, "walls": (axis.walls[0], False)})
            axes.append(axis.model_copy(update=changes))
        return Grid(axes)

    def derivative(self, field: Tensor, axis: int, local: bool = False) -> Tensor:
        """∂field along a space axis: spectral if that is periodic and even, else second-order finite differences.

        With `local` they are always finite differences, so that a missing value spoils only its neighbours.
        """
        dim, step = axis - self.dims, self.spacing[axis] * self.directions[axis]
        if self.stretched[axis]:
            points = self.axes[axis].points
            coordinates = torch.from_numpy(points - points[0]).to(field)
            return torch.gradient(field, spacing=(coordinates,), dim=dim, edge_order=2)[0]
        if local and self.periodic[axis]:
            return (field.roll(-1, dim) - field.roll(1, dim)) / (2 * step)
        return spectral.derivative(field, dim, step, self.periodic[axis])

    def divergence_terms(self, vector: Tensor, local: bool = False) -> list[Tensor]:
        """∂u/∂x, ∂v/∂y[, ∂w/∂z] of (..., component, *space)."""
        parts = vector.unbind(-self.dims - 1)
        return [self.derivative(part, self.dims - 1 - index, local) for index, part in enumerate(parts)]

    def divergence(self, vector: Tensor, local: bool = False) -> Tensor:
        """∇·u of (..., component, *space)."""
        first, *others = self.divergence_terms(vector, local)
        return sum(others, first)

    def spectrum_axes(self) -> list[int]:
        """The axes along which a spectrum means something, which may be none."""
        even = [not stretched and size > 1 for stretched, size in zip(self.stretched, self.shape, strict=True)]
        periodic = [wraps and usable for wraps, usable in zip(self.periodic, even, strict=True)]
        plain = [usable and not any(axis.walls) for axis, usable in zip(self.axes, even, strict=True)]
        return spectral.spectrum_axes(periodic, plain)

    def spectrum(self, field: Tensor) -> Tensor:
        """(2, shells) on the CPU: k and E(k) of (component, *space), along `spectrum_axes`."""
        k, energy = spectral.energy_spectrum(field, self.spacing, self.periodic, self.spectrum_axes())
        return torch.stack([k.double(), energy])

    def log_spacing(self, axis: int) -> np.ndarray:
        """The logarithm of the local spacing over the mean one, shaped to broadcast over the grid."""
        local = np.abs(np.gradient(self.axes[axis].points)) / self.spacing[axis]
        return np.log(local, dtype=np.float32).reshape(-1, *[1] * (self.dims - 1 - axis))


@lru_cache(maxsize=4)
def spectral_grid(shape: tuple[int, ...], spacing: tuple[float, ...], device: torch.device) -> spectral.SpectralGrid:
    """The wavenumbers of a periodic box, made once."""
    return spectral.SpectralGrid(shape, spacing, device=device)


def gram(fields: Sequence[Tensor]) -> np.ndarray:
    """The inner products of real or complex fields with each other, as float64 on the host."""
    products = [(a * b.conj()).real.sum(dtype=torch.float64) for i, a in enumerate(fields) for b in fields[: i + 1]]
    lower = np.zeros((len(fields), len(fields)))
    lower[np.tril_indices(len(fields))] = torch.stack(products).tolist()
    return lower + np.tril(lower, -1).T
