"""The acceleration field a(x, v, t), and sampling from it."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import InputError
from hpc.engine.model import Model
from hpc.engine.randomness import generator
from hpc.nets.mlp import MLP
from hpc.nets.unet import UNet
from hpc.vtvfm import samplers
from hpc.vtvfm.bridge import Hermite
from hpc.vtvfm.config import Config
from hpc.vtvfm.drawing import Drawer, block_size, state_shape


class Generator(Model):
    """In the observed regime the last channel is the tangent. Its `std` is the snapshot's over the time scale."""

    def __init__(self, recipe: Config, data: dict[str, Any]) -> None:
        super().__init__(data)
        self.recipe, self.shape = recipe, state_shape(data)
        self.observed = "tangent" in data["roles"]
        network, channels = recipe.model, self.shape[0]
        self.net: MLP | UNet
        if data["kind"] == "points":
            self.net = MLP(2 * channels, channels, network.width, network.depth, network.features)
            return
        sides = [-(-max(data["space"]) // 2**level) for level in range(len(network.multipliers))]
        self.net = UNet(
            *(2, 2 * channels, channels, network.width, network.multipliers, network.blocks, network.groups),
            attention=[level for level, side in enumerate(sides) if side in network.attention],
            head_channels=network.head_channels,
            dropout=network.dropout,
            classes=len(data["classes"]) if network.conditional else 0,
        )
        self.net.set_wrap(data["periodic"])

    def forward(self, x: Tensor, v: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """a for standardised states, with one t in 0..T per sample."""
        condition = t * (1000 / self.recipe.bridge.duration)
        if not self.recipe.model.precondition:
            return self.net(torch.cat([x, v], 1), condition, label)
        on_x, on_v, rest, x_size, v_size = (value.view(-1, *[1] * (x.ndim - 1)) for value in self._gaussian(t))
        return on_x * x + on_v * v + rest * self.net(torch.cat([x / x_size, v / v_size], 1), condition, label)

    def _gaussian(self, t: Tensor) -> tuple[Tensor, ...]:
        """† For white unit Gaussian data: the exact field a = on_x·x + on_v·v, the spread left, and those of x and v.

        That linear part is most of a. With it given, the network learns only how the data differs from noise.
        """
        bridge = self.recipe.bridge
        x0, v0, x1, v1 = torch.eye(4, device=t.device)
        path = Hermite.between(x0, bridge.sigma_v * v0, x1, v1 if self.observed else None, bridge.duration)
        x, v, a = path.at(t[:, None])
        xx, xv, vv, ax, av = ((p * q).sum(1) for p, q in ((x, x), (x, v), (v, v), (a, x), (a, v)))
        determinant = xx * vv - xv * xv
        on_x, on_v = (ax * vv - av * xv) / determinant, (av * xx - ax * xv) / determinant
        rest = (a - on_x[:, None] * x - on_v[:, None] * v).square().sum(1)
        return on_x, on_v, (rest + 0.25 / bridge.duration**4).sqrt(), xx.sqrt(), vv.sqrt()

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
        return (physical + 0.5).clamp(0, 255).byte() if self.data["kind"] == "images" else physical, calls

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
