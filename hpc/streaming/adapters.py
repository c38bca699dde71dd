"""What is learned from revealed windows. This file is exported: torch, relative imports and Python 3.10.

Windows here are (time, row, column, 2), in physical units.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .predictor import Predictor, variance


class Step(NamedTuple):
    """What the network was given, and what it said before any correction."""

    window: Tensor
    past: Tensor
    forecast: Tensor
    centre: Tensor


class Forecast(NamedTuple):
    forecast: Tensor
    lower: Tensor
    upper: Tensor


class Adapter:
    """The protocol, and the adapter `none`. One is made anew for each trajectory."""

    #: Whether it changes the network's weights.
    trains = False

    def __init__(self, predictor: Predictor, settings: dict[str, Any]) -> None:
        self.predictor, self.settings = predictor, settings

    def learn(self, step: Step, target: Tensor) -> float | None:
        """Takes in the truth for the step that was last finished, and may return a loss."""
        return None

    def finish(self, step: Step) -> Forecast:
        reach = 0.05 * step.forecast.abs()  # what the official scorer assumes of a forecast without bounds
        return Forecast(step.forecast, step.forecast - reach, step.forecast + reach)

    def undo(self) -> None:
        """Puts back whatever it changed in the network."""


def smooth(field: Tensor, side: float) -> Tensor:
    """The normalised taps (side, 1, side) along both axes of (..., row, column, channel), with mirrored edges."""
    for dim in (-3, -2):
        n = field.shape[dim]
        padded = torch.cat([field.narrow(dim, 1, 1), field, field.narrow(dim, n - 2, 1)], dim)
        field = (field + side * (padded.narrow(dim, 0, n) + padded.narrow(dim, 2, n))) / (1 + 2 * side)
    return field


def rescaled(forecast: Tensor, energy: Tensor, power: float = 1.0) -> Tensor:
    """Multiplies the deviation from the time mean by (energy / its own)^(power/2), clipped and smoothed."""
    mean = forecast.mean(0, keepdim=True)
    ratio = (energy / (variance(forecast) + 1e-12)).pow(power / 2).clamp(0.2, 5)
    return torch.addcmul(mean, forecast - mean, smooth(ratio, math.exp(-2)))


class E033(Adapter):
    """Running averages of the bias and of the variance, each with decay 0.9 from its first value."""

    averages: Tensor | None = None

    def learn(self, step: Step, target: Tensor) -> None:
        new = torch.stack([(target - step.forecast).mean(0, keepdim=True), variance(target)])
        self.averages = new if self.averages is None else 0.9 * self.averages + 0.1 * new

    def finish(self, step: Step) -> Forecast:
        forecast = (
            step.forecast if self.averages is None else rescaled(step.forecast + self.averages[0], self.averages[1])
        )
        reach = 0.020 * forecast.abs() + 0.140 * self.settings["sigma"]
        return Forecast(forecast, forecast - reach, forecast + reach)


class Descent(Adapter):
    """One step of Adam on each revealed window."""

    trains = True

    def __init__(self, predictor: Predictor, settings: dict[str, Any]) -> None:
        super().__init__(predictor, settings)
        part = predictor.last_layer() if settings["adapter"] == "last_layer" else predictor.net
        self.parameters = list(part.requires_grad_().parameters())
        self.originals = [parameter.detach().clone() for parameter in self.parameters]
        self.optimizer = torch.optim.Adam(self.parameters, settings["lr"])

    def learn(self, step: Step, target: Tensor) -> float:
        with torch.enable_grad():
            loss = (
                self.predictor(step.window[None], step.past[None])[0] - target
            ).square().sum() / target.square().sum()
            loss.backward()
        if torch.nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def undo(self) -> None:
        for parameter, original in zip(self.parameters, self.originals, strict=True):
            parameter.requires_grad_(False).copy_(original)
