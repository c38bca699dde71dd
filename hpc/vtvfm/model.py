"""The acceleration field a(x, v, t), and sampling from it."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import InputError
from hpc.engine.metadata import DataDescription
from hpc.engine.model import StandardisedModel
from hpc.engine.randomness import generator
from hpc.nets.mlp import MLP
from hpc.nets.unet import UNet
from hpc.vtvfm import samplers
from hpc.vtvfm.bridge import Hermite
from hpc.vtvfm.config import Config
from hpc.vtvfm.drawing import Drawer, block_size, state_shape

#: The network's fastest wave in time turns this many radians from 0 to T, so that a sampler's steps resolve it.
_TIME_SCALE = 16


class Generator(StandardisedModel):
    """In the observed regime the last channel is the tangent. Its `std` is the snapshot's over the time scale."""

    usual: Tensor

    def __init__(self, recipe: Config, data: DataDescription) -> None:
        super().__init__(data)
        self.recipe, self.shape = recipe, state_shape(data)
        self.observed = "tangent" in data.roles
        network, channels = recipe.model, self.shape[0]
        self.net: MLP | UNet
        if data.kind == "points":
            self.net = MLP(2 * channels, channels, network.width, network.depth, network.features)
            return
        # † Convolutions that wrap cannot tell where they are, yet a forced flow differs from place to place. So on a
        # periodic grid the network also sees the training data's mean field.
        wraps = any(data.periodic)
        if wraps:
            self.register_buffer("usual", torch.zeros(self.shape))
        sides = [-(-max(data.space) // 2**level) for level in range(len(network.multipliers))]
        self.net = UNet(
            *(2, (2 + wraps) * channels, channels, network.width, network.multipliers, network.blocks, network.groups),
            attention=[level for level, side in enumerate(sides) if side in network.attention],
            head_channels=network.head_channels,
            dropout=network.dropout,
            classes=len(data.classes or ()) if network.conditional else 0,
        )
        self.net.set_wrap(data.periodic)

    def forward(self, x: Tensor, v: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """a for standardised states, with one t in 0..T per sample."""
        condition = t * (_TIME_SCALE / self.recipe.bridge.duration)
        if not self.recipe.model.precondition:
            return self._network([x, v], condition, label)
        on_x, on_v, rest = self._gaussian(t).view(3, len(t), 3, *[1] * (x.ndim - 1))
        linear, guess, other = (on_x[:, row] * x + on_v[:, row] * v for row in range(3))
        return linear + rest[:, 0] * self._network([guess, other], condition, label)

    def _network(self, inputs: list[Tensor], condition: Tensor, label: Tensor | None) -> Tensor:
        if any(self.data.periodic):
            inputs.append(self.usual.expand_as(inputs[0]))
        return self.net(torch.cat(inputs, 1), condition, label)

    def _gaussian(self, t: Tensor) -> Tensor:
        """† Three linear forms in (x, v), from the closed form for white unit Gaussian data: (3, batch, 3).

        The first is the exact field. It is most of a, so the network learns only how the data differs from noise, in
        units of the spread that the form leaves. The second is the best guess at x1, and the third what is
        uncorrelated with that guess. At unit variance those two are the network's inputs: fine structure lies along
        the guess alone, which would otherwise have to be found in a mixture of x and v that changes with t.
        """
        bridge = self.recipe.bridge
        x0, v0, x1, v1 = torch.eye(4, device=t.device)
        path = Hermite.between(x0, bridge.sigma_v * v0, x1, v1 if self.observed else None, bridge.duration)
        x, v, a = path.at(t[:, None].clamp_min(1e-4 * bridge.duration))  # at t = 0 the guess has no direction
        xx, xv, vv = ((p * q).sum(1, keepdim=True) for p, q in ((x, x), (x, v), (v, v)))
        with_x, with_v = (torch.stack([(a * p).sum(1), p[:, 2]], 1) for p in (x, v))
        determinant = xx * vv - xv * xv
        on_x = torch.cat([(with_x * vv - with_v * xv) / determinant, -with_v[:, 1:]], 1)
        on_v = torch.cat([(with_v * xx - with_x * xv) / determinant, with_x[:, 1:]], 1)
        size = (on_x * on_x * xx + 2 * on_x * on_v * xv + on_v * on_v * vv).sqrt()
        size[:, 0] = 1
        rest = (a - on_x[:, :1] * x - on_v[:, :1] * v).square().sum(1, keepdim=True) + 0.25 / bridge.duration**4
        return torch.stack([on_x / size, on_v / size, rest.sqrt().expand_as(size)])

    @torch.no_grad()
    def block(self, index: int, count: int, sampler: str, labels: np.ndarray | None) -> tuple[Tensor, int]:
        """The first `count` samples of a fixed block in physical units, and the network calls made."""
        settings, bridge, calls = self.recipe.evaluate, self.recipe.bridge, 0
        size = block_size(self.data) if sampler == "dopri5" else count  # its steps depend on the whole block
        noise = self.tensor(
            generator(settings.seed, "samples", index).standard_normal((size, 2, *self.shape), np.float32)
        )
        label = None if labels is None else torch.from_numpy(labels[:size]).to(noise.device)

        def field(x: Tensor, v: Tensor, t: float) -> Tensor:
            nonlocal calls
            calls += 1
            # Sixteen bits are noisier than an adaptive solver's tolerance, and would shrink its steps without end.
            with torch.autocast(x.device.type, enabled=False) if sampler == "dopri5" else nullcontext():
                return self(x, v, x.new_full((len(x),), t), label)

        start = (field, noise[:, 0], bridge.sigma_v * noise[:, 1], bridge.duration)
        with self.precision():
            if sampler == "dopri5":
                x = samplers.dopri5(*start, settings.tolerance)
            else:
                x = samplers.FIXED_STEP[sampler](*start, settings.steps)
        channels = self.shape[0]
        physical = torch.addcmul(self.mean[:channels], x[:count], self.std[:channels])
        if not physical.isfinite().all():
            raise InputError(f"the {sampler} sampler blew up with steps={settings.steps}; use more steps")
        return (physical + 0.5).clamp(0, 255).byte() if self.data.kind == "images" else physical, calls

    def sample(self, n: int, **settings: Any) -> np.ndarray:
        """`n` samples in physical units. `settings` are those of `evaluate`, such as sampler, steps, seed and label."""
        before = self.recipe
        self.recipe = before.model_copy(
            update={"evaluate": before.evaluate.parse(before.evaluate.model_dump() | settings, "sample")}
        )
        try:
            drawer = Drawer(self.recipe, self.data, n)
            return np.concatenate([drawer.draw(self, block) for block in range(drawer.blocks)])
        finally:
            self.recipe = before
