"""The refiner's model: a base forecast, then K levels of refinement by N Euler steps each."""

import numpy as np
import torch
from torch import Tensor

from hpc.engine.metadata import DataDescription
from hpc.forecasting.fitted import Fitted
from hpc.forecasting.grid import Grid, spectral_grid
from hpc.forecasting.model import Context, Forecaster
from hpc.refiner.config import Config
from hpc.refiner.noise import colour

#: The U-Net's level embedding runs from 0 to this, as a diffusion model's time does.
_LAST_LEVEL = 1000


class Refiner(Forecaster):
    """y = net(0, level 0). Then for k = 1..K: y += σ_k·ε, and N times y += (σ_k / N)·net(y, level k).

    The network's first input channels are the estimate y. The U-Net takes the level through its embedding. A user's
    network gets k / K as one more channel, and without levels it gets neither.
    """

    recipe: Config
    #: (2, shells): k and the training data's E(k), if the noise is shaped after them.
    spectrum: Tensor | None

    def __init__(self, recipe: Config, data: DataDescription, fitted: Fitted) -> None:
        estimate, embeds_level = recipe.model.horizon * len(data.channels), recipe.model.network == "unet"
        if embeds_level:
            super().__init__(recipe, data, fitted, estimate)
        else:
            super().__init__(recipe, data, fitted, estimate + 1 if recipe.refine.levels else 0)
        self.sigmas, self._embeds_level = recipe.refine.sigmas(), embeds_level
        self.register_buffer("spectrum", torch.tensor(fitted.spectrum) if fitted.spectrum else None, persistent=False)

    def at_level(self, estimate: Tensor, context: Context, level: Tensor) -> Tensor:
        """The network's output for an estimate (batch, horizon, channel, *space) and each sample's level (batch,)."""
        parts, levels = [estimate.flatten(1, 2), context.features], max(1, len(self.sigmas))
        if self._embeds_level:
            return self(torch.cat(parts, 1), context.grid, level * (_LAST_LEVEL / levels))
        plane = (level / levels).view(-1, 1, *[1] * context.grid.dims).expand(-1, 1, *context.grid.shape)
        return self(torch.cat([*parts, plane], 1), context.grid)

    def regress(self, context: Context) -> Tensor:
        """Level 0, whose estimate is blank."""
        if not (self._embeds_level or self.sigmas):
            return super().regress(context)
        blank = context.features.new_zeros(len(context.features), self.horizon, len(self.mean), *context.grid.shape)
        return self.at_level(blank, context, blank.new_zeros(len(blank)))

    def noise(self, white: Tensor, grid: Grid) -> Tensor:
        """White noise (..., channel, *space), given the recipe's spectrum."""
        refine = self.recipe.refine
        if refine.noise == "white" and not refine.divergence_free:
            return white
        box = spectral_grid(grid.shape, grid.spacing, white.device)
        return colour(white, refine, box, self.spectrum, self.fitted.velocity)

    def predict(self, context: Context, random: np.random.Generator) -> Tensor:
        settings, grid = self.recipe.evaluate, context.grid
        substeps = settings.substeps or self.recipe.refine.substeps
        estimate = self.regress(context)
        for level, sigma in enumerate(self.sigmas[: settings.levels], 1):
            if settings.project == "level":
                estimate = self.working(self.project(self.standard(estimate, context), grid), context)
            # This noise comes from the host, so that a seed gives the forecast that it has always given.
            white = self.tensor(random.standard_normal(estimate.shape, np.float32))
            estimate = estimate.add(self.noise(white, grid), alpha=sigma)
            for _ in range(substeps):
                drift = self.at_level(estimate, context, estimate.new_full((len(estimate),), level))
                estimate = estimate.add(drift, alpha=sigma / substeps)
        return estimate
