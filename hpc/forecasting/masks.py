"""Missing values, which are NaN."""

from collections.abc import Sequence

import torch
from torch import Tensor


def filled(fields: Tensor, dims: int) -> Tensor:
    """Standardised (..., *space), with each NaN replaced by the mean of its valid neighbours, or by 0 without any."""
    valid = ~fields.isnan()
    values = fields.where(valid, 0)
    sums = torch.stack([values, valid.to(values.dtype)])
    for dim in range(-dims, 0):
        inner, spread = sums.shape[dim] - 1, sums.clone()
        spread.narrow(dim, 0, inner).add_(sums.narrow(dim, 1, inner))
        spread.narrow(dim, 1, inner).add_(sums.narrow(dim, 0, inner))
        sums = spread
    return values.where(valid, sums[0] / sums[1].clamp_min(1))


def zeros_as_missing(frames: Tensor, velocity: Sequence[int], dims: int, zero: Tensor | float = 0.0) -> Tensor:
    """(..., channel, *space) with NaN in every channel of the cells whose `velocity` channels all equal `zero`."""
    at_rest = torch.stack([(frames == zero).select(-dims - 1, channel) for channel in velocity], -dims - 1)
    return frames.masked_fill(at_rest.all(-dims - 1, keepdim=True), torch.nan)


def always_missing(history: Tensor) -> Tensor:
    """(batch, 1, channel, *space): the cells that no frame of (batch, time, channel, *space) has, such as a body's."""
    return history.isnan().all(1, keepdim=True)


def valid_mean(values: Tensor, valid: Tensor, dims: int) -> Tensor:
    """The mean over the `valid` cells of the last `dims` axes, or 0 where there is none."""
    space = tuple(range(-dims, 0))
    return values.where(valid, 0).sum(space) / valid.sum(space).clamp_min(1)
