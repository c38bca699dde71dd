"""A multilayer perceptron conditioned on one scalar, for point sets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .blocks import Recompute
from .precision import full_float32, widened

#: The condition runs from 0 to this, the range in which the U-Net's embedding of time is used too.
CONDITION_RANGE = 16
#: The condition is also seen through waves of 2, 4, 8 and 16 radians over its range.
_TIME_FREQUENCIES = 4
#: The random directions have lengths from 1 to 10^0.9 ≈ 8, which resolves lines an eighth of the data's spread apart.
_DECADES = 0.9


class MLP(nn.Module):
    """(batch, in_channels), (batch,) in 0..16 -> (batch, out_channels) in float32. Points have no grid: `dims` is 0.

    It has `depth` hidden layers of `width`. Beside the inputs it sees sines and cosines of `features` random
    directions in the first `out_channels` of them. Without those, thin structure takes many times longer to learn.
    """

    directions: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, dims: int = 0, *, width: int = 128, depth: int = 3, features: int = 0
    ) -> None:
        super().__init__()
        if dims:
            raise ValueError(f"the MLP takes points, not grids of {dims} dimensions")
        self.recompute: Recompute = "none"
        self.register_buffer("directions", torch.randn(out_channels, features) * torch.logspace(0, _DECADES, features))
        sizes = [in_channels + 1 + 2 * (features + _TIME_FREQUENCIES), *[width] * depth]
        hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, out_channels))

    def cost(self, space: Sequence[int]) -> tuple[float, dict[str, float]]:
        """One sample's forward FLOPs, and the values that training holds."""
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        flops = sum(2 * layer.weight.numel() for layer in linear)
        return flops, {"none": sum(4 * layer.in_features for layer in linear)}

    def forward(self, x: Tensor, condition: Tensor, label: None = None) -> Tensor:
        time = condition[:, None] / CONDITION_RANGE
        frequencies = 2.0 ** torch.arange(1, _TIME_FREQUENCIES + 1, device=x.device)
        with full_float32(x.device):  # a rounded angle is a wrong phase
            angles = torch.cat([x[:, : len(self.directions)] @ self.directions, time * frequencies], 1)
        return widened(self.layers(torch.cat([x, time, angles.sin(), angles.cos()], 1)))
