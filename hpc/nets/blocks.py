"""The U-Net's residual and attention blocks, for two and three dimensions."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .conv import Conv
from .norm import Norm

#: What the backward pass computes again instead of keeping: nothing, the norms and activations, or whole blocks.
Recompute = Literal["none", "norms", "blocks"]
#: The longest period of the sinusoidal embedding, over 2π, as in the Transformer and in diffusion models.
_LONGEST_PERIOD = 10000


def recomputed(function: Callable[..., Tensor], enabled: bool, *inputs: Tensor) -> Tensor:
    """Calls `function`, keeping only its inputs for the backward pass if `enabled`.

    Recomputation stops at the last tensor that the backward pass needs, so a final convolution is not run twice.
    """
    if enabled and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


class Attention(nn.Module):
    """x + self-attention over all positions of (batch, channels, *space). It starts as the identity."""

    def __init__(self, channels: int, dims: int, *, groups: int, head_channels: int) -> None:
        super().__init__()
        self.heads = math.gcd(channels, max(1, channels // head_channels))
        self.norm = Norm(groups, channels)
        self.qkv = Conv(channels, 3 * channels, dims, size=1)
        self.out = Conv(channels, channels, dims, size=1, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.qkv(self.norm.normalised(x)).movedim(1, -1).flatten(1, -2)  # (batch, position, 3 × channels)
        query, key, value = tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value)  # (batch, head, position, channel)
        return x + self.out(mixed.transpose(1, 2).flatten(2).unflatten(1, x.shape[2:]).movedim(-1, 1))


class Block(nn.Module):
    """x + conv(norm(conv(norm(x)) + embedding)), which starts as the identity. `head_channels` adds attention.

    (batch, in_channels, *space), (batch, embedding) -> (batch, out_channels, *space).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        embedding: int,
        groups: int,
        dropout: float = 0.0,
        head_channels: int | None = None,
    ) -> None:
        super().__init__()
        self.norm1 = Norm(groups, in_channels)
        self.conv1 = Conv(in_channels, out_channels, dims)
        self.cond_emb = nn.Linear(embedding, out_channels)
        self.norm2 = Norm(groups, out_channels)
        self.conv2 = Conv(out_channels, out_channels, dims, zero=True)
        self.shortcut = nn.Identity() if in_channels == out_channels else Conv(in_channels, out_channels, dims, size=1)
        self.dropout = nn.Dropout(dropout)
        self.attention: nn.Module = nn.Identity()
        if head_channels:
            self.attention = Attention(out_channels, dims, groups=groups, head_channels=head_channels)

    def forward(self, x: Tensor, embedding: Tensor, recompute: Recompute) -> Tensor:
        def block(x: Tensor, embedding: Tensor) -> Tensor:
            h = recomputed(lambda x: self.conv1(self.norm1(x)), recompute == "norms", x)
            h = h.add_(self.cond_emb(embedding).view(*h.shape[:2], *[1] * (x.ndim - 2)))
            h = recomputed(lambda h: self.conv2(self.dropout(self.norm2(h))), recompute == "norms", h)
            return h.add_(self.shortcut(x))

        # Attention is never recomputed: a caller's choice of its kernel would not hold in the backward pass.
        return self.attention(recomputed(block, recompute == "blocks", x, embedding))


def sinusoids(position: Tensor, width: int) -> Tensor:
    """(batch,) -> (batch, width) in float32: cosines, then sines, of position × 10000^(-i/h) for i < h = width/2."""
    half = width // 2
    frequencies = torch.exp(-math.log(_LONGEST_PERIOD) / half * torch.arange(half, device=position.device))
    angles = position.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)
