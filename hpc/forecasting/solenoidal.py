"""Divergence-free vector fields: recognising them whatever the units of their components, and projecting onto them."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, avg_pool3d

from datastore.format.metadata import Axis
from hpc.forecasting.grid import Grid, gram
from hpc.nets.precision import full_float32

#: Large scales count as divergence-free if the divergence is below this share of its terms. Aliased turbulence has
#: about 0.2, and unrelated components have 1.
_NEARLY_SOLENOIDAL = 0.5
#: Cells are averaged in blocks of up to this side, which leaves the large scales.
_BLOCK = 4
#: A term of the divergence whose change from cell to cell is below this share of its component is rounding.
_ROUNDING = 1e-4


def component_units(vectors: Iterable[Tensor], grid: Grid) -> np.ndarray | None:
    """The factors, one per component, under which the large scales of a vector have the least divergence.

    `vectors` are standardised, each (component, *space), and may have missing values. The factors have a root mean
    square of 1. They are None if no factors make the vector nearly divergence-free.
    """
    pool = avg_pool2d if grid.dims == 2 else avg_pool3d
    block = [max(1, min(_BLOCK, size // _BLOCK)) for size in grid.shape]
    products, cells = np.zeros((grid.dims, grid.dims)), 0
    for vector in vectors:
        terms = torch.stack(grid.divergence_terms(vector, local=bool(vector.isnan().any())))
        smooth = pool(terms.where(terms.isfinite().all(0), 0), block, 1)
        products += gram(list(smooth))
        cells += smooth[0].numel()
    sizes = np.sqrt(products.diagonal())
    varies = sizes * grid.spacing[::-1] > _ROUNDING * np.sqrt(cells)
    if varies.sum() < 2 or not np.isfinite(products).all():
        return None
    # The terms cancel best along the last principal axis of their correlations, which no scaling changes.
    squares, directions = np.linalg.eigh(products[np.ix_(varies, varies)] / np.outer(sizes[varies], sizes[varies]))
    weights = directions[:, 0] * np.sign(directions[0, 0])
    if squares[0] > _NEARLY_SOLENOIDAL**2 or np.abs(weights).min() < _ROUNDING:
        return None
    units = np.ones(grid.dims)
    units[varies] = weights / sizes[varies] / np.sqrt(np.mean((weights / sizes[varies]) ** 2))
    return units


def project(vector: Tensor, grid: Grid) -> Tensor:
    """The nearest field to (..., component, *space) whose `Grid.divergence` is zero.

    It is u - Dᵀ(DDᵀ)⁺Du, where D is the divergence. DDᵀ is a sum of one small matrix per axis, so their eigenvectors
    diagonalise it on any grid. In a periodic box this is Leray's projection.
    """
    derivatives, bases, inverse = _operators(grid.axes, vector.device)
    dims = range(-grid.dims, 0)
    with full_float32(vector.device):
        potential = grid.divergence(vector)
        for dim, basis in zip(dims, bases, strict=True):
            potential = _along(basis.T, potential, dim)
        potential = potential * inverse
        for dim, basis in zip(dims, bases, strict=True):
            potential = _along(basis, potential, dim)
        gradient = [_along(matrix.T, potential, dim) for dim, matrix in zip(dims, derivatives, strict=True)]
    return vector - torch.stack(gradient[::-1], -grid.dims - 1)


def _along(matrix: Tensor, field: Tensor, dim: int) -> Tensor:
    return (field.movedim(dim, -1) @ matrix.T).movedim(-1, dim)


@lru_cache(maxsize=2)
def _operators(axes: tuple[Axis, ...], device: torch.device) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Each axis's derivative as a matrix, its left singular vectors, and the inverse eigenvalues of DDᵀ."""
    derivatives, bases, eigenvalues = [], [], torch.zeros((), device=device)
    for axis in axes:
        matrix = Grid([axis]).derivative(torch.eye(axis.size, dtype=torch.float64), 0).T
        basis, singular, _ = torch.linalg.svd(matrix)
        singular = singular.where(singular > 1e-10 * singular[0], 0)
        derivatives.append(matrix.to(device, torch.float32))
        bases.append(basis.to(device, torch.float32))
        eigenvalues = eigenvalues[..., None] + singular.square().to(device, torch.float32)
    return derivatives, bases, torch.where(eigenvalues > 0, 1 / eigenvalues, 0)
