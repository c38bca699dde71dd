"""One window in, the next out, in physical units. This file is exported: torch, relative imports and Python 3.10.

A window is (batch, time, row, column, 2), holding u and v. A cell whose values are exactly zero is masked.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..nets.fno import FNO
from ..nets.unet import UNet


def measured(window: Tensor) -> Tensor:
    """1 where a cell holds a measurement, else 0, with a last axis of one."""
    return (window != 0).any(-1, keepdim=True).to(window.dtype)


def moments(frames: Tensor) -> Tensor:
    """Sums over the time axis, per cell: frames, measured frames, u, v, u², v². Those of several windows add up."""
    valid = measured(frames).sum(-4)
    return torch.cat([torch.full_like(valid, frames.shape[-4]), valid, frames.sum(-4), frames.square().sum(-4)], -1)


def mean_and_variance(sums: Tensor) -> tuple[Tensor, Tensor]:
    """Per cell, over the measured frames."""
    count = sums[..., 1:2].clamp_min(1)
    mean = sums[..., 2:4] / count
    return mean, (sums[..., 4:6] / count - mean.square()).clamp_min(0)


def variance(window: Tensor) -> Tensor:
    """Over time. torch's own is several times slower on an outer axis."""
    return (window - window.mean(-4, keepdim=True)).square().mean(-4, keepdim=True)


class Predictor(nn.Module):
    #: Rows: the input's mean and standard deviation, then the target's; columns: u, v.
    statistics: Tensor

    def __init__(self, spec: dict[str, Any]) -> None:
        """`spec` is the `model` section of a recipe."""
        super().__init__()
        self.spec, frames = spec, spec["window"]
        self.register_buffer("statistics", torch.tensor([[0.0, 0], [1, 1]] * 2))
        self.net: FNO | UNet
        if spec["kind"] == "fno":
            self.net = FNO(spec["width"], spec["modes"], spec["layers"], spec["hidden"], spec["heads"])
        else:
            self.net = UNet(2, 2 * frames + 12, 3 * frames + 2, spec["width"], spec["multipliers"], blocks=1)

    def last_layer(self) -> nn.Module:
        return self.net.heads if isinstance(self.net, FNO) else self.net.final_conv

    def forward(self, window: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast, and the best guess at each cell's value should it be measured.

        `past` is the moments of the latest windows, this one included.
        """
        if isinstance(self.net, UNet):
            return self._compact(window, past)
        mean, std, target_mean, target_std = self.statistics
        with_pressure = nn.functional.pad((window - mean) / std, (0, 1))
        forecast = self.net(with_pressure)[..., :2] * target_std + target_mean
        return forecast, forecast

    def _compact(self, window: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's running mean and spread are the inputs' and outputs' scale, so no regime is foreign to it."""
        mean, spread = (moment[:, None] for moment in mean_and_variance(past))
        speed = (mean.square() + spread).mean((2, 3, 4), keepdim=True).sqrt() + 1e-9
        std = (spread + (0.02 * speed).square()).sqrt()  # shrunk towards a prior, for cells that have been seen little
        valid, share = measured(window), (past[..., 1:2] / past[..., :1])[:, None]
        steady = [
            mean / speed,
            (std / speed).log() + 2,
            valid[:, -1:],
            valid[:, -4:].mean(1, keepdim=True),
            valid.mean(1, keepdim=True),
        ]
        pace = (speed / self.statistics[:2].norm()).log().expand_as(share)
        raw = (past[..., 4:6] / past[..., :1] - (past[..., 2:4] / past[..., :1]).square()).clamp_min(0)[:, None]
        energy = raw + (0.01 * speed).square()  # which counts the coming and going of the mask
        steady += [share, pace, (past[:, None, ..., :1] / window.shape[1]).log() - 1, (energy / std.square()).log()]
        planes = [((window - mean) / std * valid).permute(0, 2, 3, 1, 4).flatten(3), torch.cat(steady, -1)[:, 0]]
        output = self.net(torch.cat(planes, -1).permute(0, 3, 1, 2), window.new_zeros(len(window))).permute(0, 2, 3, 1)
        frames = output[..., 2:].unflatten(-1, (-1, 3)).permute(0, 3, 1, 2, 4)
        centre = mean + std * frames[..., :2]
        expected = centre * torch.sigmoid(2 * frames[..., 2:] + 8 * share - 3)
        # The best guess is calmer than any real flow. A last head says how much energy each cell should have.
        level = expected.mean(1, keepdim=True)
        wanted = energy * (2 * output[:, None, ..., :2] - 3).clamp(max=4).exp()
        return level + (expected - level) * (
            1 + wanted / (variance(expected) + (0.003 * speed).square())
        ).sqrt(), centre
