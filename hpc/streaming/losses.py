"""The training losses. Windows are (batch, time, row, column, 2) in working units, and a target may hold NaN."""

import torch
from torch import Tensor

from hpc.streaming.windows import TINY, CellStatistics, measured

#: What a unit of each official error costs in `final`, relative to the field's, near the leaderboard's scores.
_TKE_WEIGHT, _MEAN_WEIGHT = 0.16, 0.25
#: The centre has a head's worth of freedom of its own, so a small weight trains it and spares the forecast.
_CENTRE_WEIGHT = 0.1
#: Keeps the slope of a square root finite where a relative error is zero.
_LEAST_ERROR = 1e-12


def _relative(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|² / |b|² for each sample. A blank target says nothing, and counts as no error."""
    size = b.square().flatten(1).sum(1)
    return torch.where(size > 0, (a - b).square().flatten(1).sum(1) / size.clamp_min(TINY), 0)


def relative_squared_error(forecast: Tensor, target: Tensor) -> Tensor:
    """E033's loss: the mean over the batch of |error|² / |target|²."""
    return _relative(forecast.masked_fill(target.isnan(), 0), target.nan_to_num(0.0)).mean()


def official_errors(forecast: Tensor, centre: Tensor, target: Tensor, past: Tensor) -> dict[str, Tensor]:
    """The compact network's loss, and its terms: the three errors that RealPDE scores, and one for the centre."""
    missing = target[..., :1].isnan()
    frames = (~missing).sum(1, keepdim=True).clamp_min(1)

    def field_energy_and_mean(window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        field = window.masked_fill(missing, 0)
        mean = field.sum(1, keepdim=True) / frames
        variance = (field - mean).masked_fill(missing, 0).square().sum(1, keepdim=True) / frames
        return field, variance.sum(-1), mean

    pairs = zip(field_energy_and_mean(forecast), field_energy_and_mean(target), strict=True)
    field, tke, mean = ((_relative(a, b) + _LEAST_ERROR).sqrt().mean() for a, b in pairs)
    # Welsch's loss gives up on outliers, and so finds the centre around which a narrow interval catches most.
    variance = CellStatistics.of(past).variance.mean((1, 2, 3)).view(-1, 1, 1, 1, 1) + TINY
    welsch = (measured(target) * -torch.expm1(-(centre - target.nan_to_num(0.0)).square() / variance)).mean()
    loss = field + _TKE_WEIGHT * tke + _MEAN_WEIGHT * mean + _CENTRE_WEIGHT * welsch
    return {"loss": loss, "field": field, "tke": tke, "mean": mean, "centre": welsch}
