"""What is learned from revealed windows. This file is exported: torch, relative imports and Python 3.10.

Windows here are (time, row, column, 2), in physical units.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .predictor import Predictor, mean_and_variance, measured, variance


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
        """Takes in the truth for an earlier step, and may return a loss."""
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


def _rescaled(forecast: Tensor, energy: Tensor, power: float = 1.0) -> Tensor:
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
            step.forecast if self.averages is None else _rescaled(step.forecast + self.averages[0], self.averages[1])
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


class Calibrated(Adapter):
    """Corrections that are shrunk while there is little to go on, and intervals that maximise the expected score.

    An element's error is modelled as (its cell's scale) × (its lead's factor) × z. The scales and the distribution of
    z are running estimates, so the tails are as heavy as the data's. The half-width h then maximises
    P(|error| ≤ h)·exp(-2h/σ), around a centre that the rescaling of fluctuations has not disturbed.
    """

    BINS, REACH, DECAY = 96, 8.0, 0.9

    def __init__(self, predictor: Predictor, settings: dict[str, Any]) -> None:
        super().__init__(predictor, settings)
        self.sums: dict[str, Tensor] = {}
        self.z = torch.linspace(0, self.REACH, self.BINS + 1, device=predictor.statistics.device)[1:]
        self.counts = torch.exp(-self.z) * 100  # Laplace's distribution, until there are errors to count
        self.scales = torch.logspace(-3, 2, 128, device=self.z.device)  # in units of σ

    def _add(self, name: str, value: Tensor) -> None:
        self.sums[name] = self.DECAY * self.sums[name] + value if name in self.sums else value

    def _centre(self, step: Step) -> Tensor:
        """Where a cell was just masked the forecast is pulled towards zero, but only measured values are scored."""
        if step.centre is not step.forecast:
            return step.centre
        sound = (smooth(measured(step.window[-4:]).amin(0), 1.0) > 0.99).to(step.centre.dtype)
        usual = mean_and_variance(step.past)[0]
        return torch.lerp(usual + 0.5 * (step.centre - step.centre.mean(0)), step.centre, sound)

    def _shift(self, name: str, count: Tensor) -> Tensor:
        return self.settings["bias"] * self.sums[name] / (count + 1)

    def _guess(self, step: Step) -> tuple[Tensor, Tensor]:
        """The intervals' centres, and the mean absolute error expected of each."""
        centre, spread = self._centre(step), mean_and_variance(step.past)[1].sqrt()
        prior = 0.5 * spread + 0.1 * spread.mean() + 1e-12
        if not self.sums:
            return centre, smooth(prior, 0.5).expand_as(centre)
        scale = smooth(self.sums["error"] + 0.5 * prior, 0.5) / smooth(self.sums["seen"] + 0.5, 0.5)
        return centre + self._shift("offset", self.sums["seen"]), scale * self.sums["lead"] / (
            self.sums["lead"].mean(0) + 1e-12
        )

    def learn(self, step: Step, target: Tensor) -> None:
        valid, (centre, scale) = measured(target), self._guess(step)
        error = (target - centre).abs() * valid
        z = torch.where(valid > 0, error / (scale + 1e-12), -1)
        self.counts = self.DECAY * self.counts + torch.histc(z.clamp(max=self.REACH), self.BINS, 0, self.REACH)
        self._add("lead", (error / (scale.mean(0) + 1e-12)).clamp(max=4).mean((1, 2), keepdim=True))
        self._add("error", error.mean(0))
        self._add("seen", valid.mean(0))
        self._add("offset", ((target - self._centre(step)) * valid).mean(0))
        self._add("bias", (target - step.forecast).mean(0))
        self._add("energy", variance(target))
        self._add("windows", target.new_ones(()))

    def finish(self, step: Step) -> Forecast:
        forecast, sigma = step.forecast, self.settings["sigma"]
        if self.sums:
            forecast = forecast + self._shift("bias", self.sums["windows"])
        if self.settings["rescale"]:
            energy = (self.sums.get("energy", 0) + variance(step.window)) / (self.sums.get("windows", 0) + 1)
            forecast = _rescaled(forecast, energy, self.settings["rescale"])
        centre, scale = self._guess(step)
        best = self.z[(self.counts.cumsum(0).log() - 2 * self.scales[:, None] * self.z).argmax(1)]
        position = ((scale / sigma + 1e-30).log10() + 3) * (len(self.scales) - 1) / 5
        reach = scale * best[position.round().clamp(0, len(self.scales) - 1).long()]
        return Forecast(forecast, centre - reach, centre + reach)


ADAPTERS = {"none": Adapter, "e033": E033, "last_layer": Descent, "whole_model": Descent, "calibrated": Calibrated}
