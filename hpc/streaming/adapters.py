"""What is learned from revealed windows. Windows here are (time, row, column, 2), in the predictor's working units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .intervals import ErrorModel, StatedCoverage
from .predictor import Predictor
from .windows import TINY, smooth, time_mean, time_variance

#: The half-width that the official scorer gives a forecast without bounds, as a share of |forecast|.
DEFAULT_HALF_WIDTH = 0.05
#: E033's limits on the factor of a cell's fluctuations, and the side taps that smooth it.
_LEAST_RATIO, _MOST_RATIO, _RATIO_TAP = 0.2, 5, math.exp(-2)
#: E033's floor under a forecast's variance, here in working units.
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class Adaptation:
    """The settings of a stream, from the `evaluate` section of a recipe."""

    adapter: str
    lr: float
    blend: bool
    rescale: float
    #: The width constant of the intervals for u and for v, in physical units.
    sigma: Sequence[float]
    #: The share of values that the intervals should hold. With None they are the adapter's own.
    coverage: float | None


class Prediction(NamedTuple):
    """What the network was given, and what it said before any correction."""

    window: Tensor
    past: Tensor
    forecast: Tensor
    centre: Tensor


class BoundedForecast(NamedTuple):
    """A forecast and the ends of its intervals, each (time, row, column, 2)."""

    forecast: Tensor
    lower: Tensor
    upper: Tensor


class Adapter:
    """The base of the adapters, and the adapter `none`. One is made anew for each trajectory."""

    #: Whether it changes the network's weights.
    trains = False

    def __init__(self, predictor: Predictor, settings: Adaptation) -> None:
        self.predictor, self.settings = predictor, settings
        origin, unit, _ = predictor.units()
        #: σ, and a velocity of zero, in working units.
        self.sigma, self.zero = unit.new_tensor(settings.sigma) / unit, -origin / unit
        self.errors: ErrorModel | None = None
        if settings.coverage is not None:
            self.errors = StatedCoverage(settings.coverage, unit.device)

    def finish(self, prediction: Prediction) -> BoundedForecast:
        """Corrects the network's forecast, and bounds it."""
        forecast, centre = self.correct(prediction)
        half_width = self.errors.half_width(centre, prediction.past) if self.errors else self.half_width(centre)
        return BoundedForecast(forecast, centre - half_width, centre + half_width)

    def reveal(self, prediction: Prediction, target: Tensor) -> float | None:
        """Takes the truth for the prediction that was last finished, and may return a loss."""
        loss = self.learn(prediction, target)
        if self.errors:
            self.errors.learn(target)
        return loss

    def correct(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The forecast, and the centre of its intervals."""
        return prediction.forecast, prediction.forecast

    def half_width(self, centre: Tensor) -> Tensor:
        """That of the intervals, unless `errors` gives it."""
        return DEFAULT_HALF_WIDTH * (centre - self.zero).abs()

    def learn(self, prediction: Prediction, target: Tensor) -> float | None:
        """Updates whatever `correct` uses."""
        return None

    def undo(self) -> None:
        """Puts back whatever it changed in the network."""


def rescaled(forecast: Tensor, energy: Tensor, power: float = 1.0) -> Tensor:
    """Multiplies the deviation from the time mean by (energy / its own)^(power/2), clipped and smoothed.

    A cell whose energy is NaN keeps its own.
    """
    mean = forecast.mean(0, keepdim=True)
    swing = forecast - mean
    ratio = (energy / (swing.square().mean(0, keepdim=True) + _LEAST_VARIANCE)).pow(power / 2)
    return torch.addcmul(mean, swing, smooth(ratio.clamp(_LEAST_RATIO, _MOST_RATIO).nan_to_num(1.0), _RATIO_TAP))


class E033(Adapter):
    """Pranay Vandanapu's adapter: running averages of each cell's bias and variance, from their first values."""

    #: As published: the averages' decay, and a half-width of 0.020·|forecast| + 0.140·σ.
    DECAY, OF_FORECAST, OF_SIGMA = 0.9, 0.020, 0.140
    #: The bias and the variance, stacked. They are NaN in a cell that has always been missing.
    averages: Tensor | None = None

    def learn(self, prediction: Prediction, target: Tensor) -> None:
        new = torch.stack([time_mean(target - prediction.forecast), time_variance(target)])
        old = new if self.averages is None else torch.where(self.averages.isnan(), new, self.averages)
        self.averages = torch.lerp(torch.where(new.isnan(), old, new), old, self.DECAY)

    def correct(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        forecast = prediction.forecast
        if self.averages is not None:
            bias, variance = self.averages
            forecast = rescaled(forecast + bias.nan_to_num(0.0), variance)
        return forecast, forecast

    def half_width(self, centre: Tensor) -> Tensor:
        return self.OF_FORECAST * (centre - self.zero).abs() + self.OF_SIGMA * self.sigma


class FineTuning(Adapter):
    """One step of Adam on each revealed window's relative squared error, for the last layer or the whole network."""

    trains = True

    def __init__(self, predictor: Predictor, settings: Adaptation) -> None:
        super().__init__(predictor, settings)
        part = predictor.last_layer() if settings.adapter == "last_layer" else predictor.net
        self.parameters = list(part.requires_grad_().parameters())
        self.originals = [parameter.detach().clone() for parameter in self.parameters]
        self.optimizer = torch.optim.Adam(self.parameters, settings.lr)

    def learn(self, prediction: Prediction, target: Tensor) -> float:
        with torch.enable_grad():
            forecast = self.predictor(prediction.window[None], prediction.past[None])[0][0]
            error = (forecast - target).masked_fill(target.isnan(), 0)
            loss = error.square().sum() / (target.square().nansum() + TINY)
            loss.backward()
        if torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def undo(self) -> None:
        for parameter, original in zip(self.parameters, self.originals, strict=True):
            parameter.requires_grad_(False).copy_(original)
