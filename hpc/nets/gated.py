"""A lean backbone for flows: two gates at full resolution, around a small U-Net at half of it."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import Recompute, recomputed
from .conv import Conv, layout
from .precision import autocast_dtype, widened
from .unet import UNet

#: A gate opens no further than this. Its output then grows only in proportion to its input, not with the square.
_WIDEST_OPENING = 6.0


class Gate(nn.Module):
    """x + mix(a·silu(b)), where a and b are mixtures of x and of one convolution of it. Keeps its input's shape.

    Advection is the product of a field and a gradient, and a gate can form one in a single layer.
    """

    def __init__(self, channels: int, dims: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, dims)
        self.value = Conv(2 * channels, channels, dims, size=1)
        self.opening = Conv(2 * channels, channels, dims, size=1)
        self.out = Conv(channels, channels, dims, size=1)

    def forward(self, x: Tensor) -> Tensor:
        both = torch.cat([x, self.conv(x)], 1)
        opening = F.silu(F.hardtanh(self.opening(both), -_WIDEST_OPENING, _WIDEST_OPENING))
        return self.out(self.value(both) * opening).add_(x)


class GatedNet(nn.Module):
    """(batch, in_channels, *space) -> (batch, out_channels, *space) in float32, on a 2D or 3D grid of any size.

    It has `width` channels at full resolution. `width`, `multipliers` and `blocks` describe its U-Net, which starts at
    half resolution. A linear path runs beside all that, from each input to each output. Untrained, it gives zeros.

    Example:
        net = GatedNet(44, 20, dims=3)
        net.set_wrap([True, False, True])  # periodic in z and x
        net(torch.randn(1, 44, 16, 24, 32))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 32,
        multipliers: Sequence[int] = (1, 2),
        blocks: int = 1,
    ) -> None:
        super().__init__()
        self.recompute: Recompute = "none"
        self.lift = Conv(in_channels, width, dims, size=1)
        self.first_gate = Gate(width, dims)
        self.down = Conv(width, width, dims, stride=2)
        self.coarse = UNet(width, width, dims, width=width, multipliers=multipliers, blocks=blocks)
        self.up = Conv(width, width, dims, size=4, stride=2, up=True)
        self.second_gate = Gate(width, dims)
        self.head = Conv(width, out_channels, dims, size=1, zero=True)
        self.linear = Conv(in_channels, out_channels, dims, size=1, zero=True)

    def set_wrap(self, wrap: Sequence[bool]) -> None:
        """Chooses the space axes on which every convolution sees the opposite side instead of zeros."""
        if tuple(wrap) != self.lift.wrap:
            for module in self.modules():
                if isinstance(module, Conv):
                    module.wrap = tuple(wrap)

    def cost(self, space: Sequence[int]) -> tuple[float, dict[str, float]]:
        """One sample's forward FLOPs, and the values that training holds at its peak under each recomputation."""
        halved = [math.ceil(n / 2) for n in space]
        points, (flops, coarse) = math.prod(space), self.coarse.cost(halved)
        fine = [self.lift, *self.first_gate.children(), *self.second_gate.children(), self.head, self.linear]
        flops += 2 * points * sum(weight.numel() for conv in fine for weight in conv.parameters() if weight.ndim > 1)
        flops += 2 * math.prod(halved) * (self.down.weight.numel() + self.up.weight.numel())
        width, in_channels = self.lift.weight.shape[:2]
        # In fields of the full width: what a gate keeps, what its backward pass adds, and what lies between the gates.
        gate, passing, between = 8, 4, 3
        widths = {"none": 2 * gate, "norms": gate + 2, "blocks": gate + 2}
        return flops, {
            kind: coarse[kind] + points * (in_channels + width * (count + passing + between))
            for kind, count in widths.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        lean, self.coarse.recompute = self.recompute != "none", self.recompute
        x = x.to(autocast_dtype(x), memory_format=layout(x.ndim - 2))
        h = recomputed(lambda x: self.first_gate(self.lift(x)), lean, x)
        coarse = self.coarse(widened(self.down(h))).to(h.dtype)
        return widened(recomputed(self._finish, lean, x, h, coarse))

    def _finish(self, x: Tensor, h: Tensor, coarse: Tensor) -> Tensor:
        # An odd side comes back one point longer.
        h = h + self.up(coarse)[(..., *map(slice, h.shape[2:]))]
        return self.head(self.second_gate(h)).add_(self.linear(x))
