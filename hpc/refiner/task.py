"""FlowRefiner's objective. Each sample draws a level: 0 regresses to the truth, and the others to minus their noise."""

import numpy as np
import torch
from torch import Tensor

from datastore.physics.spectral import energy_spectrum
from hpc.engine.metadata import DataDescription
from hpc.engine.noise import normal
from hpc.engine.task import Batch
from hpc.forecasting.fitted import Fitted
from hpc.forecasting.objectives import Example
from hpc.forecasting.series import spread
from hpc.forecasting.task import ForecastTask
from hpc.forecasting.windows import Sample
from hpc.refiner.config import Config
from hpc.refiner.model import Refiner

_SPECTRUM_FRAMES = 4


class RefinerTask(ForecastTask[Config, Refiner]):
    """At level k ≥ 1 the estimate is y + (1 - τ)·σ_k·ε with τ uniform on [0, 1], and the target is -ε."""

    def build(self, data: DataDescription, fitted: Fitted) -> Refiner:
        if self.recipe.refine.needs_spectrum:
            fitted = fitted.model_copy(update={"spectrum": self._spectrum()})
        return Refiner(self.recipe, data, fitted)

    def _spectrum(self) -> list[list[float]]:
        """[k, E(k)] of the standardised velocity, or of all channels if there is none."""
        series, grid, spectra = self.series, self.series.grid, []
        std = series.statistics()[1].reshape(-1, *[1] * grid.dims)
        for target in spread(self.targets, _SPECTRUM_FRAMES):
            frame = torch.from_numpy(series.read(target, 1)[0] / std)[series.velocity or slice(None)]
            spectra.append(torch.stack(energy_spectrum(frame, grid.spacing, grid.periodic)))
        return torch.stack(spectra).mean(0).tolist()

    def gather(self, samples: list[Sample], rounds: int) -> Batch:
        chance, tau = np.array([sample.uniforms for sample in samples]).T
        levels = np.digitize(chance, np.cumsum(self.recipe.refine.level_odds()[:-1]))
        return super().gather(samples, rounds) | self._levels(levels, tau)

    def largest_batch(self, samples: int) -> Batch:
        return super().largest_batch(samples) | self._levels(
            np.full(samples, self.recipe.refine.levels), np.zeros(samples)
        )

    def _levels(self, levels: np.ndarray, tau: np.ndarray) -> Batch:
        """Each sample's level, τ and σ for the device, and the levels again for the host."""
        if not self.recipe.refine.levels:
            return {}
        drawn = {"level": levels, "tau": tau, "sigma": np.array([1, *self.recipe.refine.sigmas()])[levels]}
        return {"levels": levels.tolist()} | {name: torch.from_numpy(v.astype(np.float32)) for name, v in drawn.items()}

    def white_noise(self, batch: Batch, like: Tensor) -> Tensor:
        """Each sample's noise, made on the device. Level 0 needs none."""
        white = torch.zeros_like(like)
        for row, sample, level in zip(white, batch["samples"], batch["levels"], strict=True):
            if level:
                row.copy_(normal(self.recipe.seed, "refinement", (sample.step, sample.slot), row.shape, row.device))
        return white

    def objective(self, model: Refiner, example: Example, batch: Batch) -> Tensor:
        if not any(batch.get("levels", ())):
            return super().objective(model, example, batch)
        context, loss = example.context, self.forecast_loss
        target = model.working(example.truth, context)
        level, tau, sigma = (batch[name].view(-1, *[1] * (target.ndim - 1)) for name in ("level", "tau", "sigma"))
        offset = sigma * model.noise(self.white_noise(batch, target), context.grid)
        if self.recipe.refine.own_errors:
            with torch.no_grad():
                offset += model.regress(context) - target
            torch.clear_autocast_cache()  # its 16-bit weights were made without gradients
        refining = level > 0
        output = model.at_level(torch.where(refining, target + (1 - tau) * offset, 0), context, batch["level"])
        if loss.is_built_in:
            return loss.of_error(output - torch.where(refining, -offset / sigma, target), example.valid)
        noise_error = torch.where(refining, output + offset / sigma, 0)
        return loss(model, output, example, counts=~refining) + loss.of_error(noise_error, example.valid)
