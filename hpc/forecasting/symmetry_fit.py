"""Finds which of a grid's symmetries the training data has.

An orientation must pass two tests. The mean field must keep its shape, which a tilted jet's or a moving wall's does
not. And one local law of change must explain the frames both as they are and as turned, which fails where a mean flow,
buoyancy or rotation singles out a direction. The second test compares laws rather than moments because one short run
of isotropic turbulence has visibly anisotropic moments.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, adaptive_avg_pool3d

from datastore.format.metadata import Channel, grouped
from hpc.forecasting.fitted import Orientation, Symmetries
from hpc.forecasting.grid import Grid
from hpc.forecasting.masks import filled
from hpc.forecasting.symmetries import Augmenter, Move, grid_orientations

#: The side, by the number of dimensions, of the blocks on which the law is fitted and of the coarse mean field.
BLOCK_SIDE = {2: 48, 3: 14}
#: The law must explain this share of some channel's change. Otherwise the frames say nothing about symmetry.
_LEAST_EXPLAINED = 0.25
#: One law for two orientations may miss more than their own laws do: this share of a channel's change, and this share
#: of what those miss. What no local law explains, such as the pressure's large scales, is fitted in part by chance.
_LAW_TOLERANCE, _CHANCE_FIT = 0.02, 0.15
#: The mean square by which a standardised channel's mean field may change.
_MEAN_TOLERANCE = 0.05
#: A profile along a periodic axis is a fixed pattern if distant frames share it this well, and little else. Within one
#: trajectory more is asked than across several, because the largest eddies last long too.
_CORRELATION_WITHIN, _CORRELATION_ACROSS, _REST_CORRELATION = 0.9, 0.5, 0.3
#: The most channels whose gradients stand in for a velocity that is not stored.
_MOST_CARRIERS = 3


@dataclass(frozen=True)
class Evidence:
    """Samples of the training data, standardised and on the CPU."""

    #: (sample, 2, channel, *block): two consecutive frames on a small block. Missing values are NaN.
    steps: Tensor
    #: (sample, constant, *block): the constant fields there.
    constants: Tensor
    #: (pair, 2, channel, *coarse): the `coarsened` frames of two distant times under the same parameters.
    distant: Tensor
    #: Whether the two frames of each pair are from different trajectories.
    independent: bool


def coarsened(frame: Tensor) -> Tensor:
    """A standardised (channel, *space), averaged onto a small grid."""
    dims = frame.ndim - 1
    pool: Callable[..., Tensor] = adaptive_avg_pool2d if dims == 2 else adaptive_avg_pool3d
    return pool(filled(frame, dims), [min(n, 2 * BLOCK_SIDE[dims]) for n in frame.shape[1:]])


def fit_symmetries(
    evidence: Evidence,
    grid: Grid,
    channels: Sequence[Channel],
    units: np.ndarray,
    check_stop: Callable[[], None] = lambda: None,
) -> tuple[list[Orientation], list[bool]]:
    """The orientations that the data has, and for each axis whether it may be shifted.

    `units` are the factors that give the standardised components of each vector one unit.
    """
    shifts = [wraps and not _has_pattern(evidence, axis) for axis, wraps in enumerate(grid.periodic)]
    candidates, count = grid_orientations(grid.axes, channels), len(channels)
    standard = Symmetries(orientations=candidates, shifts=shifts, centres=[0.0] * count, units=units.tolist())
    augmenter = Augmenter(standard, channels, (np.zeros(count), np.ones(count)), torch.device("cpu"))
    homogeneous = [3 + axis for axis, shifted in enumerate(shifts) if shifted]
    means = evidence.distant.mean(homogeneous, keepdim=True) if homogeneous else evidence.distant
    law = _Law(evidence.steps, evidence.constants, channels)
    group = {candidates[0]}
    if not law.explained().max() >= _LEAST_EXPLAINED:
        return list(group), shifts
    for orientation in candidates:
        check_stop()
        if orientation in group or [shifts[axis] for axis in orientation.order] != shifts:
            continue
        move = Move(orientation, (0,) * grid.dims)
        # Chance differences of two distant frames are unrelated, so only a lasting one survives in their product.
        lasting = (augmenter.apply(means, move) - means).prod(1).transpose(0, 1).flatten(1).mean(1)
        if lasting.max() > _MEAN_TOLERANCE:
            continue
        if law.agrees_with(_Law(augmenter.apply(evidence.steps, move), move.scalars(evidence.constants), channels)):
            group = _generated(group | {orientation})
    return [orientation for orientation in candidates if orientation in group], shifts


def _has_pattern(evidence: Evidence, axis: int) -> bool:
    """Whether a channel keeps a profile along a periodic axis while the rest changes, as steady forcing makes it."""
    distant, least = evidence.distant, _CORRELATION_ACROSS if evidence.independent else _CORRELATION_WITHIN
    space = list(range(3, distant.ndim))
    fluctuation = distant - distant.mean(3 + axis, keepdim=True)
    profile = fluctuation.mean([dim for dim in space if dim != 3 + axis], keepdim=True)

    def shared_and_total(fields: Tensor) -> tuple[Tensor, Tensor]:
        return fields.prod(1, keepdim=True).mean([0, 1, *space]), fields.square().mean([0, 1, *space])

    (shared, total), (rest_shared, rest_total) = shared_and_total(profile), shared_and_total(fluctuation - profile)
    lasts = (shared > _MEAN_TOLERANCE) & (shared > least * total)
    return bool((lasts & (rest_shared <= _REST_CORRELATION * rest_total)).any())


def _generated(orientations: set[Orientation]) -> set[Orientation]:
    """The smallest group that holds these."""
    while True:
        products = {
            Orientation(
                order=tuple(first.order[axis] for axis in second.order),
                flips=tuple(first.flips[axis] != flip for axis, flip in zip(second.order, second.flips, strict=True)),
            )
            for first, second in itertools.product(orientations, repeat=2)
        }
        if products <= orientations:
            return orientations
        orientations = orientations | products


class _Law:
    """A regression of each channel's change in one frame on local terms: values, gradients, diffusion and advection."""

    def __init__(self, steps: Tensor, constants: Tensor, channels: Sequence[Channel]) -> None:
        dims = list(range(2, steps.ndim - 1))
        middle, change = steps.mean(1), steps[:, 1] - steps[:, 0]
        slopes = torch.cat([middle.roll(-1, dim) - middle.roll(1, dim) for dim in dims], 1)
        curvatures = torch.cat([middle.roll(-1, dim) + middle.roll(1, dim) - 2 * middle for dim in dims], 1)
        vectors = grouped(channels, "vector")
        velocity = list((vectors.get("velocity") or next(iter(vectors.values()), {})).values())
        carriers = middle[:, velocity] if velocity else _potential_gradients(middle[:, :_MOST_CARRIERS])
        advection = (carriers[:, :, None] * slopes[:, None]).flatten(1, 2)
        terms = torch.cat([torch.ones_like(middle[:, :1]), constants, middle, slopes, curvatures, advection, change], 1)
        inside = (..., *(slice(1, -1) if terms.shape[dim] > 2 else slice(None) for dim in dims))
        rows = terms[inside].movedim(1, -1).flatten(0, -2)
        rows = rows[rows.isfinite().all(1)].double()
        self._products, self._points, self._channels = (rows.T @ rows).numpy(), len(rows), len(channels)
        self._change = self._products.diagonal()[-self._channels :]

    def _residual(self, products: np.ndarray) -> np.ndarray:
        """Each channel's sum of squared errors. A little ridge keeps terms that are only rounding out of the fit."""
        terms = len(products) - self._channels
        ridge = 1e-6 * (self._points + 1) * np.eye(terms)
        coefficients = np.linalg.solve(products[:terms, :terms] + ridge, products[:terms, terms:])
        return products.diagonal()[terms:] - (coefficients * products[:terms, terms:]).sum(0)

    def _chance(self) -> float:
        """The share of pure noise that this many terms would explain on this many points."""
        return len(self._products) / max(1, self._points)

    def explained(self) -> np.ndarray:
        """The share of each channel's change that the law explains, beyond chance. It is 0 without change."""
        explained = self._change - self._residual(self._products)
        return explained / np.maximum(self._change, np.finfo(float).tiny) - self._chance()

    def agrees_with(self, other: "_Law") -> bool:
        """Whether one law explains the samples of both nearly as well as their own laws do (Chow's test)."""
        apart = self._residual(self._products) + other._residual(other._products)
        excess = self._residual(self._products + other._products) - apart
        allowed = _LAW_TOLERANCE * (self._change + other._change) + (_CHANCE_FIT + self._chance()) * apart
        return bool((excess <= allowed).all())


def _potential_gradients(fields: Tensor) -> Tensor:
    """∇∇⁻² of each channel of (sample, channel, *block). For 2D vorticity, these are the velocity's components."""
    dims = tuple(range(2, fields.ndim))
    k = torch.meshgrid(*(torch.fft.fftfreq(fields.shape[dim]) for dim in dims), indexing="ij")
    k2 = torch.stack(k).square().sum(0)
    potential = torch.fft.fftn(fields.nan_to_num(0), dim=dims) * torch.where(k2 > 0, 1 / k2, 0)
    gradients = torch.cat([torch.fft.ifftn(1j * part * potential, dim=dims).real for part in k], 1)
    return gradients / max(fields.shape[2:])
