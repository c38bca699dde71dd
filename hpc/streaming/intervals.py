"""Intervals from the errors seen so far. Windows are (time, row, column, 2), in working units."""

import math

import torch
from torch import Tensor

from .windows import TINY, CellStatistics, measured, smooth

#: The weight that a running sum keeps at each window, which gives it a memory of about ten.
DECAY = 0.9
#: Before any error is seen, a cell's is guessed from its own spread and from the mean of all cells'.
_OWN_SPREAD, _MEAN_SPREAD = 0.5, 0.1
#: That guess counts for this many windows.
_PRIOR_WINDOWS = 0.5
#: The weight of each neighbour in a cell's scale, beside 1 for the cell itself.
_NEIGHBOUR = 0.5
#: An error counts towards its lead's factor as at most this many scales, so that outliers do not set it.
_OUTLIER = 4


class ErrorModel:
    """An error is modelled as (its cell's scale) × (its lead's factor) × z, where a lead is a frame of the forecast.

    The scales, the factors and the distribution of z are running estimates, so the tails are as heavy as the data's.
    Subclasses choose the half-width.
    """

    def __init__(self) -> None:
        #: Running sums for each cell, of |error| and of the share measured; and for each lead, of the scaled error.
        self._sums: list[Tensor] = []
        #: The centre and the expected |error| of the latest forecast.
        self.centre = self.scale = torch.empty(0)

    def half_width(self, centre: Tensor, past: Tensor) -> Tensor:
        """For intervals around `centre`, given the `cell_sums` of the latest windows. It broadcasts to a window."""
        spread = CellStatistics.of(past).variance.sqrt()
        prior = _OWN_SPREAD * spread + _MEAN_SPREAD * spread.mean() + math.sqrt(TINY)
        if self._sums:
            error, seen, lead = self._sums
            cells = smooth(error + _PRIOR_WINDOWS * prior, _NEIGHBOUR) / smooth(seen + _PRIOR_WINDOWS, _NEIGHBOUR)
            self.scale = cells * (lead + TINY) / (lead.mean(0) + TINY)
        else:
            self.scale = smooth(prior, _NEIGHBOUR)[None]
        self.centre = centre
        return self.scale * self._multiple()

    def learn(self, target: Tensor) -> None:
        """Takes the truth for the latest forecast."""
        valid = measured(target)
        error = (target - self.centre).abs().nan_to_num(0.0) * valid
        self._count(torch.where(valid > 0, error / self.scale, -1))
        lead = (error / self.scale.mean(0)).clamp(max=_OUTLIER).mean((1, 2), keepdim=True)
        # A frame that is missing altogether says nothing of its lead, so it counts as a typical one.
        present = valid.amax((1, 2), keepdim=True)
        lead = torch.where(present > 0, lead, lead.sum(0) / present.sum().clamp_min(1))
        new = [error.mean(0), valid.mean(0), lead]
        self._sums = [DECAY * old + term for old, term in zip(self._sums, new, strict=True)] if self._sums else new

    def _multiple(self) -> Tensor:
        """The half-width, in units of `scale`."""
        raise NotImplementedError

    def _count(self, z: Tensor) -> None:
        """Takes each |error| in units of `scale`, or -1 where nothing was measured."""
        raise NotImplementedError


class BestScore(ErrorModel):
    """The half-width h that maximises P(|error| ≤ h)·exp(-2h/σ), which is RealPDE's `sps`. `sigma` is (2,)."""

    #: The histogram of z. No wider interval is ever the best.
    BINS, LARGEST_Z = 96, 8.0
    #: The best z is tabulated for this many scales, from 10^-3 to 10^2 of σ.
    SCALES, LOWEST, HIGHEST = 128, -3, 2
    #: The weight of Laplace's distribution, which stands in until there are errors to count.
    PRIOR_COUNT = 100

    def __init__(self, sigma: Tensor) -> None:
        super().__init__()
        self._sigma = sigma
        self._z = torch.linspace(0, self.LARGEST_Z, self.BINS + 1, device=sigma.device)[1:]
        self._counts = self.PRIOR_COUNT * torch.exp(-self._z)
        self._scales = torch.logspace(self.LOWEST, self.HIGHEST, self.SCALES, device=sigma.device)

    def _multiple(self) -> Tensor:
        best = self._z[(self._counts.cumsum(0).log() - 2 * self._scales[:, None] * self._z).argmax(1)]
        position = ((self.scale / self._sigma).log10() - self.LOWEST) * (self.SCALES - 1) / (self.HIGHEST - self.LOWEST)
        return best[position.round().clamp(0, self.SCALES - 1).long()]

    def _count(self, z: Tensor) -> None:
        self._counts = DECAY * self._counts + torch.histc(z.clamp(max=self.LARGEST_Z), self.BINS, 0, self.LARGEST_Z)


class StatedCoverage(ErrorModel):
    """Intervals that hold a share `coverage` of the measured values.

    The half-width is a quantile of z. Its level rises after windows that were covered too little and falls after the
    others, as in adaptive conformal inference (Gibbs and Candès, arXiv 2106.00170), so a flow that drifts is followed.
    """

    #: The histogram of log10 z, wide enough for the far tail.
    BINS, LOWEST, HIGHEST = 240, -3.0, 3.0
    #: The share of a window's shortfall that the next ones make up.
    GAIN = 0.3
    #: The first forecast's scale is only a guess from the spread, and its z are about this many times Laplace's.
    FIRST_Z = 1.4

    def __init__(self, coverage: float, device: torch.device) -> None:
        super().__init__()
        self._coverage = coverage
        self._level = torch.full((), coverage, device=device)
        self._z = torch.full((), -self.FIRST_Z * math.log(1 - coverage), device=device)
        self._counts = torch.zeros(self.BINS, device=device)

    def _multiple(self) -> Tensor:
        return self._z

    def _count(self, z: Tensor) -> None:
        valid = z >= 0
        covered = (valid & (z <= self._z)).sum() / valid.sum()
        # At most half of what is left either way, so that the level stays a probability.
        lowest, highest = self._coverage / 2, (1 + self._coverage) / 2
        self._level = (self._level + self.GAIN * (self._coverage - covered)).clamp(lowest, highest)
        if not self._sums:  # these errors are about to set the scales, which leaves z with a mean of 1
            self._z = torch.full_like(self._z, -math.log(1 - self._coverage))
            return
        logarithm = torch.where(valid, z.log10().clamp(self.LOWEST, self.HIGHEST), self.LOWEST - 1)
        self._counts = DECAY * self._counts + torch.histc(logarithm, self.BINS, self.LOWEST, self.HIGHEST)
        below = self._counts.cumsum(0) - self._counts
        # The bins that lie below the quantile, the last of them in part.
        bins = ((self._level * self._counts.sum() - below) / (self._counts + TINY)).clamp(0, 1).sum()
        self._z = 10 ** (self.LOWEST + bins * (self.HIGHEST - self.LOWEST) / self.BINS)
