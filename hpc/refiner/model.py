"""The refiner's model: a base forecast, then K levels of refinement by N Euler steps each.

The network works in a "working" space. In the paper's form that is the standardised field. In the residual form it is
(field - base) / scale, where the base is the last frame or the solver's forecast, and `scale` is the typical error of
that base at each lead and channel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore import InputError, Store
from datastore.format.metadata import Record
from hpc.engine.metadata import DataDescription
from hpc.engine.model import StandardisedModel
from hpc.engine.randomness import generator
from hpc.nets.unet import UNet
from hpc.refiner.config import Config
from hpc.refiner.noise import colour
from hpc.refiner.prior import SHELLS, Closure, Solver, box_of


class Context(NamedTuple):
    """What a forecast is conditioned on."""

    #: (batch, features, z, y, x): the network's inputs besides the estimate.
    features: Tensor
    #: Broadcasts to (batch, horizon, channel, z, y, x); None in the paper's form.
    base: Tensor | None


class Fitted(Record):
    prior: bool = False
    spectrum: list[list[float]] | None = None
    file_axes: bool = False


class Refiner(StandardisedModel):
    fitted: Fitted
    scale: Tensor
    lag_scale: Tensor
    closure: Tensor

    def __init__(self, recipe: Config, data: DataDescription, fitted: Fitted) -> None:
        super().__init__(data)
        self.fitted = fitted
        self.recipe, self.sigmas = recipe, recipe.refine.sigmas()
        network, channels = recipe.model, data.channels
        self.history, self.horizon, self.has_prior = network.history, network.horizon, fitted.prior
        self.velocity = [channels.index(name) for name in "uvw"] if {"u", "v", "w"} <= set(channels) else []
        self.periodic, self.spacing = list(data.periodic), data.spacing or [1.0] * 3
        #: Imported weights expect the axes of their .npy files; this is how the store has reordered those.
        self.transposition = data.transposition if fitted.file_axes else None
        frames = network.horizon * (1 + self.has_prior) + network.history
        self.net = UNet(
            3,
            frames * len(channels),
            network.horizon * len(channels),
            network.width,
            network.multipliers,
            network.blocks,
        )
        if network.residual:
            self.register_buffer("scale", torch.ones(network.horizon, len(channels), 1, 1, 1))
            self.register_buffer("lag_scale", torch.ones(max(network.history, network.horizon), len(channels), 1, 1, 1))
        if self.has_prior:
            self.register_buffer("closure", torch.zeros(1 + SHELLS))

    def bind(self, store: Store) -> None:
        self.data = self.data.model_copy(update={"space": [cut.stop for cut in self.recipe.region(store)]})
        self.periodic, self.spacing = store.periodic, store.spacing
        if self.fitted.file_axes:
            self.transposition = store.attrs["transposition"]

    def solvers(self, count: int) -> list[Solver]:
        """A new one for each sample of a batch; none if the model has no prior."""
        if not self.has_prior:
            return []
        viscosity, *upkeep = self.closure.tolist()
        return [Solver(self.spacing, self.data.dt or 1, Closure(viscosity, tuple(upkeep))) for _ in range(count)]

    def solved(self, last: Tensor, solvers: Sequence[Solver] = ()) -> Tensor:
        """The solver's forecast from standardised frames (batch, channel, z, y, x). Other scalars than p persist."""
        frames = self.physical(last)
        result = frames[:, None].repeat(1, self.horizon, 1, 1, 1, 1)
        for frame, target, solver in zip(frames, result, solvers or self.solvers(len(last)), strict=True):
            fields = solver.forecast(frame[self.velocity], self.horizon)
            target[:, self.velocity] = fields[:, :3]
            if "p" in self.data.channels:
                pressure = self.data.channels.index("p")
                target[:, pressure] = fields[:, 3] + frame[pressure].mean()
        return self.standardise(result)

    def context(self, history: Tensor, solved: Tensor | None = None) -> Context:
        """From standardised frames (batch, history, channel, z, y, x), and the solver's forecast if it is known."""
        if not self.recipe.model.residual:
            return Context(history.flatten(1, 2), None)
        base = last = history[:, -1:]
        features = [(history[:, :-1] - last) / self.lag_scale[: self.history - 1].flip(0), last]
        if self.has_prior:
            base = self.solved(last[:, 0]) if solved is None else solved
            features.append((base - last) / self.lag_scale[: self.horizon])
        return Context(torch.cat(features, 1).flatten(1, 2), base)

    def working(self, standard: Tensor, context: Context) -> Tensor:
        return standard if context.base is None else (standard - context.base) / self.scale

    def standard(self, working: Tensor, context: Context) -> Tensor:
        return working if context.base is None else torch.addcmul(context.base, working, self.scale)

    def forward(self, estimate: Tensor, context: Context, level: Tensor, periodic: Sequence[bool]) -> Tensor:
        """The network's output for each sample's level; it has the estimate's shape."""
        self.net.set_wrap([wraps and self.recipe.model.periodic for wraps in periodic])
        inputs = torch.cat([estimate.flatten(1, 2), context.features], 1)
        axes = self.transposition or [0, 1, 2]
        output = self.net(inputs.permute(0, 1, *(2 + np.argsort(axes))), level * (1000 / max(1, len(self.sigmas))))
        return output.permute(0, 1, *(2 + axis for axis in axes)).unflatten(1, estimate.shape[1:3])

    def noise(self, white: Tensor) -> Tensor:
        refine = self.recipe.refine
        if refine.noise == "white" and not refine.divergence_free:
            return white
        fitted = white.new_tensor(self.fitted.spectrum) if self.fitted.spectrum else None
        return colour(white, refine, box_of(white.shape[-3:], tuple(self.spacing), white.device), fitted, self.velocity)

    def base_forecast(self, context: Context, periodic: Sequence[bool]) -> Tensor:
        """Level 0, in the working space."""
        batch, _, *space = context.features.shape
        blank = context.features.new_zeros(batch, self.horizon, len(self.mean), *space)
        return self(blank, context, blank.new_zeros(batch), periodic)

    def advance(
        self, history: Tensor, periodic: Sequence[bool], random: np.random.Generator, solvers: list[Solver]
    ) -> Tensor:
        """One round in standardised units: (batch, history, ...) -> (batch, horizon, ...)."""
        settings, refine = self.recipe.evaluate, self.recipe.refine
        substeps = settings.substeps or refine.substeps
        context = self.context(history, self.solved(history[:, -1], solvers) if solvers else None)
        estimate = self.base_forecast(context, periodic)
        for level, sigma in enumerate(self.sigmas[: settings.levels], 1):
            if settings.project == "level":
                estimate = self.working(self.project(self.standard(estimate, context), periodic), context)
            white = self.tensor(random.standard_normal(estimate.shape, np.float32))
            estimate = estimate.add(self.noise(white), alpha=sigma)
            for _ in range(substeps):
                drift = self(estimate, context, estimate.new_full((len(estimate),), level), periodic)
                estimate = estimate.add(drift, alpha=sigma / substeps)
        standard = self.standard(estimate, context)
        return standard if settings.project == "off" else self.project(standard, periodic)

    def project(self, standard: Tensor, periodic: Sequence[bool]) -> Tensor:
        """Leray projection of the physical velocity."""
        if not (self.velocity and all(periodic)):
            raise InputError("evaluate.project needs u, v and w in a box that is periodic on every axis")
        fields = self.physical(standard)
        box = box_of(fields.shape[-3:], tuple(self.spacing), fields.device)
        fields[:, :, self.velocity] = box.inverse(box.project(box.forward(fields[:, :, self.velocity])))
        return self.standardise(fields)

    @torch.no_grad()
    def forecast(
        self, history: Any, steps: int | None = None, seed: int = 0, periodic: Sequence[bool] | None = None
    ) -> Tensor:
        """The next `steps` frames (one round's, by default) after (batch, time, channel, z, y, x), in physical units.

        An axis counts as periodic if it was so in training and has the same length, unless `periodic` says otherwise.
        """
        frames, steps = self.tensor(history), self.horizon if steps is None else steps
        if frames.ndim != 6 or frames.shape[1] < self.history or frames.shape[2] != len(self.mean) or steps < 1:
            raise InputError(
                f"forecast takes (batch, time ≥ {self.history}, {len(self.mean)} channels, z, y, x) and steps ≥ 1, not "
                f"{tuple(frames.shape)} and {steps}"
            )
        if not frames[:, -self.history :].isfinite().all():
            raise InputError("the history holds NaN or infinite values")
        rounds = self.rollout(frames, generator(seed, "forecast"), periodic)
        return torch.cat([next(rounds) for _ in range(-(-steps // self.horizon))], 1)[:, :steps]

    @torch.no_grad()
    def rollout(self, history: Tensor, random: np.random.Generator, periodic: Sequence[bool] | None = None) -> Any:
        """Yields round after round without end, each fed back to the next, in physical units."""
        if periodic is None:
            periodic = [w and n == m for w, n, m in zip(self.periodic, history.shape[3:], self.data.space, strict=True)]
        if self.has_prior and not all(periodic):
            raise InputError("this model corrects a spectral solver, so it needs a whole periodic box")
        frames, solvers = self.standardise(history[:, -self.history :]), self.solvers(len(history))
        while True:
            with self.precision():
                coming = self.advance(frames, periodic, random, solvers)
            frames = (
                torch.cat([frames, coming], 1)[:, -self.history :]
                if self.history > self.horizon
                else coming[:, -self.history :]
            )
            yield self.physical(coming)
