"""Our adapter. This file is exported: torch, relative imports and Python 3.10."""

from typing import Any

import torch
from torch import Tensor

from .adapters import Adapter, Forecast, Step, rescaled, smooth
from .predictor import Predictor, mean_and_variance, measured, variance


class Blend:
    """A base plus a weighted sum of fields. Each lead has its own weights, a ridge regression over all cells."""

    DECAY, RIDGE = 0.95, 0.1

    def __init__(self, prior: Tensor) -> None:
        self._prior = self._weights = prior[:, None]
        self._gram: Any = 0
        self._moment: Any = 0
        self._count = 0.0

    def __call__(self, base: Tensor, *terms: Tensor) -> Tensor:
        self._base, self._terms = base, torch.stack(torch.broadcast_tensors(*terms), 1)
        return base + (self._weights.mT @ self._terms.flatten(2)).view_as(self._terms[:, 0])

    def learn(self, target: Tensor, trust: Tensor | None = None) -> None:
        """Takes the truth for the latest call, and a weight for each element."""
        terms = self._terms.flatten(2)
        weighted = terms if trust is None else terms * trust.flatten(1)[:, None]
        self._gram = self.DECAY * self._gram + weighted @ terms.mT
        self._moment = self.DECAY * self._moment + weighted @ (target - self._base).flatten(1)[..., None]
        self._count = self.DECAY * self._count + 1
        ridge = self._gram.diagonal(0, 1, 2).mean(1)[:, None, None] * (self.RIDGE / self._count) + 1e-20
        identity = torch.eye(len(self._prior), device=target.device)
        self._weights = torch.linalg.solve_ex(self._gram + ridge * identity, self._moment + ridge * self._prior)[0]


class Calibrated(Adapter):
    """Blends the network with what has been seen, and gives intervals that maximise the expected score.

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
        self.of_forecast = Blend(self.z.new_tensor([1, 1, 0, 0]))
        self.of_centre = Blend(self.z.new_tensor([1, 1, 0.5, 0, 0]))

    def _add(self, name: str, value: Tensor) -> None:
        self.sums[name] = self.DECAY * self.sums[name] + value if name in self.sums else value

    def _blended(self, step: Step, usual: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast counts masked zeros, as its scores do. The centre does not, since only measured values count."""
        raw, level = step.past[..., 2:4] / step.past[..., :1], step.forecast.mean(0)
        forecast = self.of_forecast(
            raw, step.forecast - level, level - raw, step.window[-1] - raw, step.window.mean(0) - raw
        )
        valid, level = measured(step.window), step.centre.mean(0)
        # Near a cell that was just masked, a network's forecast is pulled towards zero.
        sound = (smooth(valid[-4:].amin(0), 1.0) > 0.99).to(valid.dtype)
        swing, lately = step.centre - level, (step.window - usual) * valid
        terms = (swing * sound, (level - usual) * sound, swing * (1 - sound), lately[-1], lately.mean(0))
        return forecast, self.of_centre(usual, *terms)

    def _expected_error(self, spread: Tensor) -> Tensor:
        prior = 0.5 * spread + 0.1 * spread.mean() + 1e-12
        if not self.sums:
            return smooth(prior, 0.5)[None]
        scale = smooth(self.sums["error"] + 0.5 * prior, 0.5) / smooth(self.sums["seen"] + 0.5, 0.5)
        return scale * (self.sums["lead"] / (self.sums["lead"].mean(0) + 1e-12))

    def learn(self, step: Step, target: Tensor) -> None:
        valid, scale = measured(target), self._scale
        error = (target - self._centre).abs() * valid
        z = torch.where(valid > 0, error / (scale + 1e-12), -1)
        self.counts = self.DECAY * self.counts + torch.histc(z.clamp(max=self.REACH), self.BINS, 0, self.REACH)
        self._add("lead", (error / (scale.mean(0) + 1e-12)).clamp(max=4).mean((1, 2), keepdim=True))
        self._add("error", error.mean(0))
        self._add("seen", valid.mean(0))
        self._add("energy", variance(target))
        self._add("windows", target.new_ones(()))
        if self.settings["blend"]:
            self.of_forecast.learn(target)
            # An outlier is missed wherever a narrow interval lies, so it has little say.
            self.of_centre.learn(target, valid / ((scale + scale.mean()).square() + 4 * error.square() + 1e-20))

    def finish(self, step: Step) -> Forecast:
        usual, spread = mean_and_variance(step.past)
        forecast, centre = self._blended(step, usual) if self.settings["blend"] else (step.forecast, step.centre)
        if self.settings["rescale"]:
            energy = (self.sums.get("energy", 0) + variance(step.window)) / (self.sums.get("windows", 0) + 1)
            forecast = rescaled(forecast, energy, self.settings["rescale"])
        scale = self._expected_error(spread.sqrt())
        self._centre, self._scale = centre, scale
        best = self.z[(self.counts.cumsum(0).log() - 2 * self.scales[:, None] * self.z).argmax(1)]
        position = ((scale / self.settings["sigma"] + 1e-30).log10() + 3) * (len(self.scales) - 1) / 5
        reach = scale * best[position.round().clamp(0, len(self.scales) - 1).long()]
        return Forecast(forecast, centre - reach, centre + reach)
