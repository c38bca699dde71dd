"""A multilayer perceptron conditioned on one scalar, for point sets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpc.nets.blocks import Recompute

_TIME_FREQUENCIES = 4


class MLP(nn.Module):
    """(batch, inputs), (batch,) in 0..16 -> (batch, outputs).

    Beside the inputs it sees sines and cosines of `features` random directions in the first `outputs` of them.
    Without those, thin structure takes many times longer to learn.
    """

    directions: Tensor

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, features: int) -> None:
        super().__init__()
        self.recompute: Recompute = "none"
        self.register_buffer("directions", torch.randn(outputs, features) * torch.logspace(0, 0.9, features))
        sizes = [inputs + 1 + 2 * (features + _TIME_FREQUENCIES), *[width] * depth]
        hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, outputs))

    def cost(self, space: Sequence[int]) -> tuple[float, dict[str, float]]:
        """One sample's forward FLOPs, and the values that training holds."""
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        return sum(2 * layer.weight.numel() for layer in linear), {
            "none": sum(4 * layer.in_features for layer in linear)
        }

    def forward(self, x: Tensor, condition: Tensor, label: None = None) -> Tensor:
        time = condition[:, None] / 16
        with torch.autocast(x.device.type, enabled=False):
            angles = torch.cat(
                [
                    x[:, : len(self.directions)] @ self.directions,
                    time * 2.0 ** torch.arange(1, _TIME_FREQUENCIES + 1, device=x.device),
                ],
                1,
            )
        return self.layers(torch.cat([x, time, angles.sin(), angles.cos()], 1)).float()
