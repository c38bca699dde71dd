"""The scores of one round of one held-out run. Fields are in physical units, and a truth of NaN counts in none."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpc.forecasting.grid import Grid
from hpc.forecasting.masks import valid_mean

_WINDOW = 7
#: The Well adds this to a frame's variance. Here it is a share of the training variance, so that units do not matter.
_VARIANCE_FLOOR = 1e-7


@dataclass(frozen=True)
class Errors:
    """Each field has one entry per channel, and is 0 for a channel that has no valid cell."""

    #: The mean over frames of sqrt(mean squared error / the frame's unbiased variance), as The Well defines it.
    vrmse: np.ndarray
    mse: np.ndarray
    mae: np.ndarray
    #: The truth's mean square.
    square: np.ndarray
    #: The share of the cells that are valid, which weighs the three means above.
    valid: np.ndarray
    #: The share of the frames that have a variance, which weighs `vrmse`.
    frames: np.ndarray

    @classmethod
    def of(cls, forecast: Tensor, truth: Tensor, std: Tensor) -> "Errors":
        """From (time, channel, *space), and the training data's standard deviation in each channel."""
        dims, rows = truth.ndim - 2, []
        for ours, theirs in zip(forecast, truth, strict=True):  # a frame at a time, to spare memory
            valid, error = ~theirs.isnan(), ours - theirs
            centre = valid_mean(theirs, valid, dims).view_as(std)
            means = [valid_mean(x, valid, dims) for x in (error**2, error.abs(), theirs**2, (theirs - centre) ** 2)]
            rows.append(torch.stack([*means, valid.flatten(1).sum(1), std.flatten()]))
        mse, mae, square, variance, count, scale = torch.stack(rows, 1).cpu().double().numpy()
        variance = variance * count / np.maximum(count - 1, 1) + _VARIANCE_FLOOR * scale**2
        varies, weights = count > 1, count / np.maximum(count.sum(0), 1)
        return cls(
            vrmse=np.where(varies, np.sqrt(mse / variance), 0).sum(0) / np.maximum(varies.sum(0), 1),
            mse=(mse * weights).sum(0),
            mae=(mae * weights).sum(0),
            square=(square * weights).sum(0),
            valid=count.mean(0) / truth[0, 0].numel(),
            frames=varies.mean(0),
        )

    @staticmethod
    def overall(values: np.ndarray, weights: np.ndarray) -> float:
        """The weighted mean over the channels, or 0 if nothing was measured."""
        return float(np.average(values, weights=weights)) if weights.any() else 0.0


def ensemble_scores(members: Sequence[Tensor], truth: Tensor) -> dict[str, list[float]]:
    """For each channel of (time, channel, *space): the fair CRPS of two or more members, and their variance.

    The variance is scaled by 1 + 1/members, so that a calibrated ensemble's equals the squared error of its mean.
    """
    count, rows = len(members), []
    # Over the sorted members, these weights give half the mean distance between two of them.
    weights = (2 * torch.arange(count, device=truth.device) - (count - 1)) / (count * (count - 1))
    for channel, theirs in enumerate(truth.unbind(1)):
        errors = torch.stack([member[:, channel] - theirs for member in members], -1).sort(-1).values
        fields = errors.abs().mean(-1) - (errors * weights).sum(-1), errors.var(-1) * (1 + 1 / count)
        rows.append(torch.stack([valid_mean(field, ~theirs.isnan(), theirs.ndim) for field in fields]))
    return dict(zip(("crps", "variance"), torch.stack(rows, 1).tolist(), strict=True))


def _window_means(x: Tensor, periodic: Sequence[bool]) -> Tensor:
    """Means over windows of side 7 of (*space), in four additions per axis. A shorter axis is one window."""
    for dim, wraps in enumerate(periodic):
        if x.shape[dim] < _WINDOW:
            x = x.mean(dim, keepdim=True) * _WINDOW
            continue
        if wraps:
            x = torch.cat([x, x.narrow(dim, 0, _WINDOW - 1)], dim)
        n = x.shape[dim] - _WINDOW + 1
        pairs = x.narrow(dim, 0, n + 4) + x.narrow(dim, 1, n + 4)
        x = (pairs.narrow(dim, 0, n) + pairs.narrow(dim, 2, n)).add_(pairs.narrow(dim, 4, n)).add_(x.narrow(dim, 6, n))
    return x.div_(_WINDOW ** len(periodic))


def ssim(a: Tensor, b: Tensor, periodic: Sequence[bool], valid: Tensor | None = None) -> Tensor:
    """The structural similarity of two fields (*space), with a uniform window of side 7 and population variances.

    With `valid`, each window takes only its valid cells, and counts by their number.
    """
    if valid is not None:
        neutral = valid_mean(b, valid, b.ndim)  # within the truth's range, so it does not widen that
        a, b = a.where(valid, neutral), b.where(valid, neutral)
    spread = torch.maximum(a.amax() - a.amin(), b.amax() - b.amin())
    # With s = a + b and d = a - b: 2·cov = (var s - var d)/2 and var a + var b = (var s + var d)/2, and likewise for
    # the means. That is four windowed sums instead of five. Centring s keeps its variance from cancelling.
    centre = a.mean() + b.mean()
    s, d = (a + b).sub_(centre), a - b
    if valid is not None:
        s = s.where(valid, 0)
    mean_s, mean_d, var_s, var_d = moments = [_window_means(x, periodic) for x in (s, d, s * s, d * d)]
    share = None if valid is None else _window_means(valid.to(a.dtype), periodic)
    if share is not None:
        for moment in moments:
            moment.div_(share.clamp_min(1e-6))
    var_s.addcmul_(mean_s, mean_s, value=-1).add_(2 * (0.03 * spread) ** 2)
    var_d.addcmul_(mean_d, mean_d, value=-1)
    mean_s.add_(centre).square_().add_(2 * (0.01 * spread) ** 2)
    mean_d.square_()
    local = (mean_s - mean_d).div_(mean_s.add_(mean_d)).mul_(var_s - var_d).div_(var_s.add_(var_d))
    similarity = local.mean() if share is None else (local * share).sum() / share.sum()
    return similarity.where(spread != 0, (a == b).all())


def mean_ssim(forecast: Tensor, truth: Tensor, periodic: Sequence[bool], masked: bool) -> list[float]:
    """For each channel of (time, channel, *space), the mean SSIM of the frames that have a valid cell."""
    pairs = zip(forecast.flatten(0, 1), truth.flatten(0, 1), strict=True)
    values = torch.stack([ssim(a, b, periodic, ~b.isnan() if masked else None) for a, b in pairs])
    measured = ~truth.isnan().flatten(2).all(2)
    return valid_mean(values.view(truth.shape[:2]).T, measured.T, 1).tolist()


def flow_scores(velocity: Tensor, truth: Tensor, grid: Grid, masked: bool) -> dict[str, list[float]]:
    """For each frame of a velocity (time, component, *space): the mean of ½|u|², and the largest and mean |∇·u|.

    Only cells where the true velocity gives these count.
    """
    rows = []
    for ours, theirs in zip(velocity, truth, strict=True):
        energy, size = 0.5 * ours.square().sum(0), grid.divergence(ours, local=masked).abs_()
        if masked:
            measured, derivable = ~theirs.isnan().any(0), ~grid.divergence(theirs, local=True).isnan()
            means = valid_mean(energy, measured, grid.dims), valid_mean(size, derivable, grid.dims)
            rows.append(torch.stack([means[0], size.where(derivable, 0).max(), means[1]]))
        else:
            rows.append(torch.stack([energy.mean(), size.max(), size.mean()]))
    return dict(zip(("energy", "div_max", "div_mean"), torch.stack(rows, 1).tolist(), strict=True))
