"""Our adapter. Windows here are (time, row, column, 2), in the predictor's working units."""

import torch
from torch import Tensor

from .adapters import Adaptation, Adapter, Prediction, rescaled
from .intervals import DECAY, BestScore, ErrorModel
from .predictor import RECENT_FRAMES, Predictor
from .windows import TINY, CellStatistics, filled, known, measured, smooth, time_variance


class Blend:
    """A base plus a weighted sum of fields. Each lead has its own weights, a ridge regression over all cells."""

    #: A few weights can afford a memory of twenty windows. The pull towards `prior` is that of a tenth of a window.
    DECAY, RIDGE = 0.95, 0.1

    def __init__(self, prior: Tensor) -> None:
        self._prior = self._weights = prior[:, None]
        self._gram = self._moment = prior.new_zeros(())
        self._count = 0.0

    def __call__(self, base: Tensor, *terms: Tensor) -> Tensor:
        """One term for each weight. All broadcast to a window."""
        self._base, self._terms = base, torch.stack(torch.broadcast_tensors(*terms), 1)
        return base + (self._weights.mT @ self._terms.flatten(2)).view_as(self._terms[:, 0])

    def learn(self, target: Tensor, trust: Tensor) -> None:
        """Takes the truth for the latest call, and a weight for each of its elements, which is 0 where it is NaN."""
        terms = self._terms.flatten(2)
        weighted = terms * trust.flatten(1)[:, None]
        residual = (target - self._base).nan_to_num(0.0).flatten(1)[..., None]
        self._gram = self.DECAY * self._gram + weighted @ terms.mT
        self._moment = self.DECAY * self._moment + weighted @ residual
        self._count = self.DECAY * self._count + 1
        ridge = self._gram.diagonal(0, 1, 2).mean(1)[:, None, None] * (self.RIDGE / self._count) + TINY
        identity = torch.eye(len(self._prior), device=target.device)
        self._weights = torch.linalg.solve_ex(self._gram + ridge * identity, self._moment + ridge * self._prior)[0]


class Calibrated(Adapter):
    """Blends the network with what has been seen, and sizes its intervals from its own errors.

    The intervals lie around a centre that the rescaling of fluctuations has not disturbed.
    """

    errors: ErrorModel

    def __init__(self, predictor: Predictor, settings: Adaptation) -> None:
        super().__init__(predictor, settings)
        if settings.coverage is None:
            self.errors = BestScore(self.sigma)
        #: Running sums for each cell, of the variance within a window and of the windows that had one.
        self._energy = self._windows = self.sigma.new_zeros(())
        # At first the network is trusted in full, and by half beside a mask. The latest frames are not used.
        self._of_forecast = Blend(self.sigma.new_tensor([1, 1, 0, 0]))
        self._of_centre = Blend(self.sigma.new_tensor([1, 1, 0.5, 0, 0]))

    def correct(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        forecast, centre = prediction.forecast, prediction.centre
        if self.settings.blend:
            cells = CellStatistics.of(prediction.past)
            forecast, centre = self._blended_forecast(prediction, cells), self._blended_centre(prediction, cells)
        if self.settings.rescale:
            energy, windows = _energy_sums(prediction.window)
            forecast = rescaled(forecast, (self._energy + energy) / (self._windows + windows), self.settings.rescale)
        return forecast, centre

    def _blended_forecast(self, prediction: Prediction, cells: CellStatistics) -> Tensor:
        """It counts masked zeros, as its scores do."""
        mean, level = cells.raw_mean, prediction.forecast.mean(0)
        lately = filled(prediction.window, mean) - mean
        return self._of_forecast(mean, prediction.forecast - level, level - mean, lately[-1], lately.mean(0))

    def _blended_centre(self, prediction: Prediction, cells: CellStatistics) -> Tensor:
        """It leaves masked zeros out, since intervals are scored on measured values only."""
        valid, level = measured(prediction.window), prediction.centre.mean(0)
        # Near a cell that was just masked, a network's forecast is pulled towards zero. One masked cell among the
        # nine takes a ninth from their mean.
        clear = (smooth(valid[-RECENT_FRAMES:].amin(0), 1.0) > 0.99).to(valid.dtype)
        swing, lately = prediction.centre - level, (filled(prediction.window, cells.mean) - cells.mean) * valid
        terms = (swing * clear, (level - cells.mean) * clear, swing * (1 - clear), lately[-1], lately.mean(0))
        return self._of_centre(cells.mean, *terms)

    def learn(self, prediction: Prediction, target: Tensor) -> None:
        if self.settings.rescale:
            energy, windows = _energy_sums(target)
            self._energy, self._windows = DECAY * self._energy + energy, DECAY * self._windows + windows
        if self.settings.blend:
            self._of_forecast.learn(target, known(target))
            # An outlier is missed wherever a narrow interval lies, so it has little say: these are Cauchy's weights.
            error, scale = (target - self.errors.centre).nan_to_num(0.0), self.errors.scale
            self._of_centre.learn(target, measured(target) / ((scale + scale.mean()).square() + (2 * error).square()))


def _energy_sums(window: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's variance over time and a count of 1, or zeros for a cell that is missing throughout."""
    variance = time_variance(window)
    return variance.nan_to_num(0.0), known(variance)
