"""A U-Net conditioned on one scalar, for two and three dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import Attention, Block, Recompute, recomputed, sinusoids
from .conv import Conv, layout
from .norm import Norm
from .precision import autocast_dtype, full_float32, widened


class UNet(nn.Module):
    """(batch, in_channels, *space) -> (batch, out_channels, *space) in float32, on a grid of any size.

    Level i has `width × multipliers[i]` channels and `blocks` residual blocks, on a grid halved i times. `groups` is
    the number of groups in each norm. `attention` lists the levels that have it, from 0; if any has, so has the
    middle. With `classes` the network also takes a label. An untrained network gives zeros.

    Example:
        net = UNet(4, 4, dims=3, width=32, multipliers=(1, 2))
        net.set_wrap([True, False, True])  # periodic in z and x
        net(torch.randn(1, 4, 16, 24, 32))
    """

    down_blocks: Any
    up_blocks: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 64,
        multipliers: Sequence[int] = (1, 2, 2, 4),
        blocks: int = 2,
        groups: int = 1,
        attention: Sequence[int] = (),
        head_channels: int = 64,
        dropout: float = 0.0,
        classes: int = 0,
    ) -> None:
        super().__init__()
        if dims not in (2, 3):
            raise ValueError(f"the U-Net takes grids of 2 or 3 dimensions, not {dims}")

        def block(inputs: int, outputs: int, attends: bool) -> Block:
            heads = head_channels if attends else None
            return Block(
                inputs, outputs, dims, embedding=4 * width, groups=groups, dropout=dropout, head_channels=heads
            )

        self.width = width
        self.recompute: Recompute = "none"
        self.layout = layout(dims)
        self.time_embed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, 4 * width))
        self.label_embed = nn.Embedding(classes, 4 * width) if classes else None
        # Fewer bits would round away small perturbations of the input before any filter has seen them.
        self.image_proj = Conv(in_channels, width, dims, float32=True)
        self.down_blocks = nn.ModuleList()
        self.downsamples = nn.ModuleList()
        channels, skips = width, [width]
        for level, multiplier in enumerate(multipliers):
            if level:
                self.downsamples.append(Conv(channels, channels, dims, stride=2))
                skips.append(channels)
            self.down_blocks.append(nn.ModuleList())
            for _ in range(blocks):
                self.down_blocks[-1].append(block(channels, width * multiplier, level in attention))
                channels = width * multiplier
                skips.append(channels)
        self.middle = nn.ModuleList(block(channels, channels, attends) for attends in (bool(attention), False))
        self.upsamples = nn.ModuleList()
        self.up_blocks = nn.ModuleList()
        for level, multiplier in enumerate(reversed(multipliers)):
            if level:
                self.upsamples.append(Conv(channels, channels, dims, size=4, stride=2, up=True))
            self.up_blocks.append(nn.ModuleList())
            for _ in range(blocks + 1):
                attends = len(multipliers) - 1 - level in attention
                self.up_blocks[-1].append(block(channels + skips.pop(), width * multiplier, attends))
                channels = width * multiplier
        self.final_norm = Norm(groups, channels)
        self.final_conv = Conv(channels, out_channels, dims, zero=True)

    def set_wrap(self, wrap: Sequence[bool]) -> None:
        """Chooses the space axes on which every convolution sees the opposite side instead of zeros."""
        if tuple(wrap) != self.image_proj.wrap:
            for module in self.modules():
                if isinstance(module, Conv):
                    module.wrap = tuple(wrap)

    def cost(self, space: Sequence[int]) -> tuple[float, dict[str, float]]:
        """One sample's forward FLOPs, and the values that training holds at its peak under each recomputation."""
        volumes = [math.prod(math.ceil(n / 2**level) for n in space) for level in range(len(self.down_blocks))]
        placed: list[tuple[Any, int]] = [
            (self.image_proj, volumes[0]),
            (self.final_conv, volumes[0]),
            (self.middle, volumes[-1]),
        ]
        placed += [*zip(self.down_blocks, volumes, strict=True), *zip(self.downsamples, volumes[1:], strict=True)]
        placed += [*zip(self.up_blocks, volumes[::-1], strict=True), *zip(self.upsamples, volumes[:0:-1], strict=True)]
        parts = [(part, volume) for module, volume in placed for part in module.modules()]
        flops = sum(2 * part.weight.numel() * volume for part, volume in parts if isinstance(part, Conv))
        blocks = [(part, volume) for part, volume in parts if isinstance(part, Block)]
        inputs = [block.norm1.num_channels * volume for block, volume in blocks]
        inner = sum(block.norm2.num_channels * volume for block, volume in blocks)
        attending = [(part.norm.num_channels, volume) for part, volume in parts if isinstance(part, Attention)]
        flops += sum(4 * channels * volume**2 for channels, volume in attending)
        inner += sum(3 * channels * volume for channels, volume in attending)
        # A norm, its GELU and the convolution each keep their input. The widest block's backward pass adds to that.
        passing = 5 * max(inputs) + 4 * self.width * volumes[0]
        copies = 4 if self.final_norm.widens() else 3
        kept = {
            "none": copies * (sum(inputs) + inner) - 2 * max(inputs),
            "norms": sum(inputs) + inner,
            "blocks": sum(inputs),
        }
        return flops, {kind: values + passing for kind, values in kept.items()}

    def forward(self, x: Tensor, condition: Tensor | None = None, label: Tensor | None = None) -> Tensor:
        """`condition` is one number for each sample, such as a time or a noise level. `label` is its class."""
        if condition is None:
            condition = x.new_zeros(len(x))
        with full_float32(x.device):
            embedding = self.time_embed(sinusoids(condition, self.width).to(x.dtype))
            if self.label_embed:
                embedding = embedding + self.label_embed(label)
            h = self.image_proj(x.contiguous(memory_format=self.layout))
        h = h.to(autocast_dtype(h))
        skips = [h]
        for level, blocks in enumerate(self.down_blocks):
            if level:
                h = self.downsamples[level - 1](h)
                skips.append(h)
            for block in blocks:
                h = block(h, embedding, self.recompute)
                skips.append(h)
        for block in self.middle:
            h = block(h, embedding, self.recompute)
        for level, blocks in enumerate(self.up_blocks):
            if level:
                h = self.upsamples[level - 1](h)
                if h.shape[2:] != skips[-1].shape[2:]:
                    mode = "bilinear" if h.ndim == 4 else "trilinear"
                    h = F.interpolate(h, skips[-1].shape[2:], mode=mode).to(h.dtype)
            for block in blocks:
                h = block(torch.cat([h, skips.pop()], 1), embedding, self.recompute)
        return widened(recomputed(lambda h: self.final_conv(self.final_norm(h)), self.recompute != "none", h))
