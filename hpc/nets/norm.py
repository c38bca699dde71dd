"""The U-Net's group normalisation, in the form that is fastest on each device."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import wide_dtype, widened

#: One compiled kernel serves one shape, and a U-Net has dozens of shapes. torch's own limit is 8.
_COMPILED_SHAPES = 256
#: On groups narrower than a vector register, the CPU's 16-bit kernel is several times slower than float32's...
_VECTOR_CHANNELS = 32
#: ...except in the forward pass on this many points or more, for which torch has another kernel.
_FAST_FORWARD_POINTS = 1024


def _by_group(x: Tensor, groups: int) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """`x` as (batch, group, channel, *space), the axes within a group, and the shape that a weight takes beside it."""
    grouped = x.unflatten(1, (groups, -1))
    return grouped, tuple(range(2, grouped.ndim)), (groups, -1, *[1] * (x.ndim - 2))


def _definition(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    """Group normalisation written out. Unless it is compiled, it holds several float32 copies of `x`."""
    grouped, within, per_channel = _by_group(widened(x), groups)
    centred = grouped - grouped.mean(within, keepdim=True)
    scale = weight.view(per_channel) * torch.rsqrt(centred.square().mean(within, keepdim=True) + eps)
    return (centred * scale + bias.view(per_channel)).flatten(1, 2).to(x.dtype)


@lru_cache(maxsize=1)
def _compiled() -> Callable[..., Tensor]:
    """The norm and its GELU as one kernel."""

    def norm_and_gelu(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        return F.gelu(_definition(x, weight, bias, groups, eps))

    return torch._dynamo.config.patch(recompile_limit=_COMPILED_SHAPES)(torch.compile(norm_and_gelu, dynamic=False))


class _ByReductions(torch.autograd.Function):
    """Group normalisation from ordinary reductions, with no tensor of the input's size wider than the input.

    Reductions widen as they read, and `out=` and in-place operations narrow as they write; autocast changes neither.
    The moments are taken about `pivot`, the mean rounded to the input's type, since E[x²] - E[x]² loses its digits
    when the mean is large.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        grouped, within, per_channel = _by_group(x, groups)
        pivot = grouped.mean(within, keepdim=True)
        result = torch.empty_like(x)
        centred = torch.sub(grouped, pivot, out=result.unflatten(1, (groups, -1)))
        offset = centred.mean(within, keepdim=True, dtype=wide_dtype(x))
        length = torch.linalg.vector_norm(centred, dim=within, keepdim=True, dtype=offset.dtype)
        variance = length.square() / grouped.shape[2:].numel() - offset.square()
        inverse_std = torch.rsqrt(variance.clamp_min(0) + eps)
        scale = weight.view(per_channel) * inverse_std
        torch.addcmul(bias.view(per_channel) - (pivot + offset) * scale, grouped, scale, out=centred)
        ctx.save_for_backward(x, weight, bias, pivot, offset, inverse_std)
        ctx.groups, ctx.eps = groups, eps
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, pivot, offset, inverse_std = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted, which the saved statistics cannot give
            inputs = [t if t.requires_grad else t.detach().requires_grad_() for t in (x, weight, bias)]
            output = _definition(inputs[0], inputs[1], inputs[2], ctx.groups, ctx.eps)
            return (*torch.autograd.grad(output, inputs, gradient, create_graph=True), None, None)
        grouped, within, per_channel = _by_group(x, ctx.groups)
        gradient, space, count = gradient.unflatten(1, (ctx.groups, -1)), within[1:], grouped.shape[2:].numel()
        # z is the standardised input, so that its products with the gradient stay within fp16's range.
        result = torch.empty_like(x)
        z = torch.sub(grouped, pivot, out=result.unflatten(1, (ctx.groups, -1)))
        torch.addcmul(-offset * inverse_std, z, inverse_std, out=z)
        of_bias = gradient.sum(space, keepdim=True, dtype=offset.dtype)
        of_weight = (gradient * z).sum(space, keepdim=True, dtype=offset.dtype)
        # With g = gradient·weight/σ, the input's gradient is g - mean(g) - z·mean(g·z), over each group.
        scale = weight.view(per_channel) * inverse_std
        level, slope = ((scale * total).sum(2, keepdim=True) / -count for total in (of_bias, of_weight))
        torch.addcmul(level, z, slope, out=z).addcmul_(gradient, scale)
        return result, of_weight.sum(0).flatten(), of_bias.sum(0).flatten(), None, None


class Norm(nn.GroupNorm):
    """Group normalisation followed by GELU. (batch, channel, *space) keeps its shape, precision and memory layout."""

    fused = False

    def fuse(self) -> None:
        """Has torch.compile join the reductions, the scaling and GELU, for each shape as it is first met."""
        self.fused = True

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            return _compiled()(x, self.weight, self.bias, self.num_groups, self.eps)
        h = self.normalised(x)
        return F.gelu(h) if h.requires_grad else torch.ops.aten.gelu_(h)

    def widens(self) -> bool:
        """Whether a 16-bit input is normalised, and kept for the backward pass, as a float32 copy."""
        return self.weight.is_cpu and self.num_channels < _VECTOR_CHANNELS * self.num_groups

    def normalised(self, x: Tensor) -> Tensor:
        """The normalisation alone, without GELU."""
        if not x.is_cpu:
            return self.by_reductions(x)
        if x.itemsize == 2 and self.widens() and (x.requires_grad or x.shape[2:].numel() < _FAST_FORWARD_POINTS):
            return super().forward(x.float()).to(x.dtype)
        return super().forward(x)

    def by_reductions(self, x: Tensor) -> Tensor:
        """The form for GPUs.

        torch's CUDA kernel gives each (sample, group) one thread block, which leaves a GPU idle on one large cube,
        and it returns channels-first float32.
        """
        return _ByReductions.apply(x, self.weight, self.bias, self.num_groups, self.eps)
