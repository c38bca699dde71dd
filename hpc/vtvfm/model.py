"""The acceleration field a(x, v, t), and sampling from it."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import InputError, Store
from hpc.engine.metadata import DataDescription
from hpc.engine.model import StandardisedModel
from hpc.engine.randomness import generator
from hpc.nets.mlp import CONDITION_RANGE, MLP
from hpc.nets.precision import full_float32
from hpc.nets.unet import UNet
from hpc.vtvfm import samplers
from hpc.vtvfm.bridge import Hermite
from hpc.vtvfm.config import Config, Evaluate
from hpc.vtvfm.sampling import Sampler, block_size, state_shape

#: The name that the mean field has in weights files.
_MEAN_FIELD = "usual"
#: At t = 0 the best guess at x1 has no direction, so the closed form is taken no earlier than this share of T.
_EARLIEST = 1e-4
#: Added to the variance that the closed form leaves, times T⁴. That alone vanishes at T, where real data's does not.
_LEAST_VARIANCE = 0.25


class Generator(StandardisedModel):
    """The network of a(x, v, t) for points, images or snapshots. `sample` draws from it.

    In the observed regime the data's last channel is the tangent, whose `std` is the snapshot's over the time scale.
    A channel that is constant in the training data has a `std` of zero.
    """

    def __init__(self, recipe: Config, data: DataDescription) -> None:
        super().__init__(data)
        #: (channel, *space) of one sample.
        self.shape = state_shape(data)
        self.recipe, self.observed = recipe, "tangent" in data.roles
        network, channels = recipe.model, self.shape[0]
        self.net: MLP | UNet
        if data.kind == "points":
            self.net = MLP(2 * channels, channels, width=network.width, depth=network.depth, features=network.features)
            return
        inputs = 2 * channels
        if any(data.periodic):
            self.register_buffer(_MEAN_FIELD, torch.zeros(self.shape))
            inputs += channels
        sides = [math.ceil(max(data.space) / 2**level) for level in range(len(network.multipliers))]
        self.net = UNet(
            inputs,
            channels,
            dims=2,
            width=network.width,
            multipliers=network.multipliers,
            blocks=network.blocks,
            groups=network.groups,
            attention=[level for level, side in enumerate(sides) if side in network.attention],
            head_channels=network.head_channels,
            dropout=network.dropout,
            classes=len(data.classes or ()) if network.conditional else 0,
        )
        self.net.set_wrap(data.periodic)

    @property
    def mean_field(self) -> Tensor:
        """† The standardised mean of the training data, which the network also sees on a periodic grid.

        Convolutions that wrap cannot tell where they are, yet a forced flow differs from place to place.
        """
        return self.get_buffer(_MEAN_FIELD)

    def bind(self, store: Store) -> None:
        if list(store.space) != self.data.space:
            theirs, ours = ("×".join(map(str, space)) for space in (store.space, self.data.space))
            raise InputError(f"{store.path} holds {store.kind} of {theirs}, but the model draws {ours}")

    def forward(self, x: Tensor, v: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """a for standardised states of (batch, channel, *space), with one t in 0..T per sample."""
        # The network's fastest wave in time turns 16 radians from 0 to T, so that a sampler's steps resolve it.
        condition = t * (CONDITION_RANGE / self.recipe.bridge.duration)
        if not self.recipe.model.precondition:
            return self._network([x, v], condition, label)
        on_x, on_v, rest = self._gaussian(t).view(3, len(t), 3, *[1] * (x.ndim - 1))
        linear, guess, other = (on_x[:, row] * x + on_v[:, row] * v for row in range(3))
        return linear + rest[:, 0] * self._network([guess, other], condition, label)

    def _network(self, inputs: list[Tensor], condition: Tensor, label: Tensor | None) -> Tensor:
        if any(self.data.periodic):
            inputs.append(self.mean_field.expand_as(inputs[0]))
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
        x, v, a = path.at(t[:, None].clamp_min(_EARLIEST * bridge.duration))
        xx, xv, vv = ((p * q).sum(1, keepdim=True) for p, q in ((x, x), (x, v), (v, v)))
        with_x, with_v = (torch.stack([(a * p).sum(1), p[:, 2]], 1) for p in (x, v))
        determinant = xx * vv - xv * xv
        on_x = torch.cat([(with_x * vv - with_v * xv) / determinant, -with_v[:, 1:]], 1)
        on_v = torch.cat([(with_v * xx - with_x * xv) / determinant, with_x[:, 1:]], 1)
        size = (on_x * on_x * xx + 2 * on_x * on_v * xv + on_v * on_v * vv).sqrt()
        size[:, 0].fill_(1)  # the field itself keeps its size
        rest = (a - on_x[:, :1] * x - on_v[:, :1] * v).square().sum(1, keepdim=True)
        rest = rest + _LEAST_VARIANCE / bridge.duration**4
        return torch.stack([on_x / size, on_v / size, rest.sqrt().expand_as(size)])

    @torch.no_grad()
    def block(self, index: int, count: int, settings: Evaluate, labels: np.ndarray | None) -> tuple[np.ndarray, int]:
        """The first `count` samples of a fixed block in physical units, and the network calls made."""
        bridge, adaptive, calls = self.recipe.bridge, settings.sampler == "dopri5", 0
        size = block_size(self.data) if adaptive else count  # its steps depend on the whole block
        random = generator(settings.seed, "samples", index)
        x0, v0 = self.tensor(random.standard_normal((size, 2, *self.shape), np.float32)).unbind(1)
        label = None if labels is None else torch.from_numpy(labels[:size]).to(self.device)

        def field(x: Tensor, v: Tensor, t: float) -> Tensor:
            nonlocal calls
            calls += 1
            # Fewer bits are noisier than an adaptive solver's tolerance, and would shrink its steps without end.
            with full_float32(x.device) if adaptive else nullcontext():
                return self(x, v, x.new_full((len(x),), t), label)

        with self.precision():
            if adaptive:
                x = samplers.dopri5(field, x0, bridge.sigma_v * v0, bridge.duration, settings.tolerance)
            else:
                x = samplers.FIXED_STEP[settings.sampler](
                    field, x0, bridge.sigma_v * v0, bridge.duration, settings.steps
                )
        channels = self.shape[0]
        physical = torch.addcmul(self.mean[:channels], x[:count], self.std[:channels])
        if not physical.isfinite().all():
            raise InputError(f"the {settings.sampler} sampler blew up with steps={settings.steps}; use more steps")
        if self.data.kind == "images":
            physical = (physical + 0.5).clamp(0, 255).byte()
        return physical.cpu().numpy(), calls

    def sample(self, n: int, **settings: Any) -> np.ndarray:
        """(n, channel, *space) in physical units. `settings` are those of `evaluate`: sampler, steps, seed, label."""
        chosen = Evaluate.parse(self.recipe.evaluate.model_dump() | settings, "sample")
        sampler = Sampler(self.recipe, self.data, n, chosen)
        return np.concatenate([sampler.draw(self, block) for block in range(sampler.blocks)])
