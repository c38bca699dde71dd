"""U-Net blocks for two and three dimensions. Padding and normalisation each live in one place here."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import winograd

#: What the backward pass computes again instead of keeping: nothing, the norms and activations, or whole blocks.
Recompute = Literal["none", "norms", "blocks"]


class _Wrap(torch.autograd.Function):
    """Pads the chosen axes by one cell from the opposite side, with one copy and no change of memory layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wrap: tuple[bool, ...]) -> Tensor:
        ctx.axes = [axis for axis, wraps in enumerate(wrap, 2) if wraps]
        ctx.inner = (..., *(slice(1, -1) if wraps else slice(None) for wraps in wrap))
        shape = [n + 2 * (axis in ctx.axes) for axis, n in enumerate(x.shape)]
        padded = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout(len(wrap)))
        padded[ctx.inner] = x
        for axis in ctx.axes:
            padded.select(axis, 0).copy_(padded.select(axis, -2))
            padded.select(axis, -1).copy_(padded.select(axis, 1))
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The gradient comes fresh from the one convolution that read the padded tensor, so it may be changed in place.
        for axis in reversed(ctx.axes):
            gradient.select(axis, 1).add_(gradient.select(axis, -1))
            gradient.select(axis, -2).add_(gradient.select(axis, 0))
        return gradient[ctx.inner].contiguous(memory_format=layout(gradient.ndim - 2)), None


def _wrapped(x: Tensor, wrap: tuple[bool, ...]) -> Tensor:
    return _Wrap.apply(x, wrap) if any(wrap) else x


def layout(dims: int) -> torch.memory_format:
    return torch.channels_last if dims == 2 else torch.channels_last_3d


class Conv(nn.Module):
    """A convolution that keeps the grid, divides it by `stride`, or with `up` doubles it.

    Beyond an edge it sees zeros, or on the axes in `wrap` the opposite side.
    """

    def __init__(
        self, dims: int, inputs: int, outputs: int, size: int = 3, stride: int = 1, zero: bool = False, up: bool = False
    ) -> None:
        super().__init__()
        kind = f"{'ConvTranspose' if up else 'Conv'}{dims}d"
        standard = getattr(nn, kind)(inputs, outputs, size)  # for torch's initialisation
        self.weight, self.bias = standard.weight, standard.bias
        self.stride, self.up, self.reach = stride, up, int(size > 1)
        self.wrap = (False,) * dims
        self._function = getattr(F, f"{'conv_transpose' if up else 'conv'}{dims}d")
        if zero:
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        padding = [(3 if self.up else 0) if wraps else self.reach for wraps in self.wrap]
        if self.weight.shape[2:] == (3, 3, 3) and self.stride == 1 and winograd.pays(x):
            x = _wrapped(x, (False, *self.wrap[1:]))
            return winograd.Winograd.apply(x, self.weight, self.bias, self.wrap[0], padding[1:])
        x = _wrapped(x, self.wrap) if self.reach else x
        return self._function(x, self.weight, self.bias, self.stride, padding)


class Norm(nn.GroupNorm):
    """Group normalisation followed by GELU, keeping the input's precision and memory layout."""

    fused = False

    def fuse(self) -> None:
        """Has torch.compile join the reductions, the scaling and GELU, for each shape as it is first met."""
        self.fused = True
        self.compile(dynamic=False, recompile_limit=256)

    def forward(self, x: Tensor) -> Tensor:
        h = self.normalised(x)
        return F.gelu(h) if h.requires_grad or self.fused else torch.ops.aten.gelu_(h)

    def widens(self) -> bool:
        """On groups narrower than a vector register, the CPU's 16-bit kernel is several times slower than float32's."""
        return self.weight.is_cpu and self.num_channels < 32 * self.num_groups

    def normalised(self, x: Tensor) -> Tensor:
        if self.fused or not x.is_cpu:
            return self.by_moments(x)
        # From 1024 points torch has another forward kernel, which is fast at any width.
        if x.itemsize == 2 and self.widens() and (x.requires_grad or x.shape[2:].numel() < 1024):
            return super().forward(x.float()).to(x.dtype)
        return super().forward(x)

    def by_moments(self, x: Tensor) -> Tensor:
        """The same normalisation from ordinary reductions.

        torch's CUDA kernel gives each (sample, group) one thread block, which leaves a GPU idle on one large cube,
        and it returns channels-first float32.
        """
        grouped = x.unflatten(1, (self.num_groups, -1))
        # Both reductions widen as they read, so that no float32 copy of x is kept for the backward pass.
        over: dict[str, Any] = {"dim": tuple(range(2, grouped.ndim)), "keepdim": True, "dtype": torch.float32}
        mean = grouped.mean(**over)
        square = torch.linalg.vector_norm(grouped, **over).square() / grouped.shape[2:].numel()
        variance = (square - mean.square()).clamp_min(0)
        shape = (self.num_groups, -1, *[1] * (x.ndim - 2))
        scale = self.weight.view(shape) * torch.rsqrt(variance + self.eps)
        shift = self.bias.view(shape) - mean * scale
        return torch.addcmul(shift.flatten(1, 2), x, scale.flatten(1, 2)).to(x.dtype)


def recomputed(function: Callable[..., Tensor], enabled: bool, *inputs: Tensor) -> Tensor:
    """Calls `function`, keeping only its inputs for the backward pass if `enabled`.

    Recomputation stops at the last tensor that the backward pass needs, so a final convolution is not run twice.
    """
    if enabled and torch.is_grad_enabled():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


class Attention(nn.Module):
    """x + self-attention over all positions of a 2D grid. It starts as the identity."""

    def __init__(self, channels: int, groups: int, head_channels: int) -> None:
        super().__init__()
        self.heads = math.gcd(channels, max(1, channels // head_channels))
        self.norm = Norm(groups, channels)
        self.qkv = Conv(2, channels, 3 * channels, size=1)
        self.out = Conv(2, channels, channels, size=1, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.qkv(self.norm.normalised(x)).permute(0, 2, 3, 1).flatten(1, 2)
        mixed = F.scaled_dot_product_attention(*tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4))
        return x + self.out(mixed.transpose(1, 2).flatten(2).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2))


class Block(nn.Module):
    """x + conv(norm(conv(norm(x)) + embedding)). It starts as the identity. `head_channels` adds attention."""

    def __init__(
        self,
        dims: int,
        inputs: int,
        outputs: int,
        embedding: int,
        groups: int,
        dropout: float = 0.0,
        head_channels: int = 0,
    ) -> None:
        super().__init__()
        self.norm1 = Norm(groups, inputs)
        self.conv1 = Conv(dims, inputs, outputs)
        self.cond_emb = nn.Linear(embedding, outputs)
        self.norm2 = Norm(groups, outputs)
        self.conv2 = Conv(dims, outputs, outputs, zero=True)
        self.shortcut = Conv(dims, inputs, outputs, size=1) if inputs != outputs else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.attention = Attention(outputs, groups, head_channels) if head_channels else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor, recompute: Recompute) -> Tensor:
        def block(x: Tensor, embedding: Tensor) -> Tensor:
            h = recomputed(lambda x: self.conv1(self.norm1(x)), recompute == "norms", x)
            h = h.add_(self.cond_emb(embedding).view(*h.shape[:2], *[1] * (x.ndim - 2)))
            h = recomputed(lambda h: self.conv2(self.dropout(self.norm2(h))), recompute == "norms", h)
            return h.add_(self.shortcut(x))

        # Attention is never recomputed: a caller's choice of its kernel would not hold in the backward pass.
        return self.attention(recomputed(block, recompute == "blocks", x, embedding))


def sinusoids(position: Tensor, width: int) -> Tensor:
    """(batch,) -> (batch, width): cosines, then sines, of position × 10000^(-i/h) for i < h = width/2."""
    half = width // 2
    angles = position.float()[:, None] * torch.exp(-math.log(10000) / half * torch.arange(half, device=position.device))
    return torch.cat([angles.cos(), angles.sin()], 1)
