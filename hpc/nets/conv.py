"""The U-Net's convolution. All padding, with zeros or from the opposite side, lives here."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import full_float32, without_tf32

#: oneDNN, which convolves on CPUs, gives wrong weight gradients or writes outside its buffers when it has to pad an
#: axis that is shorter than the kernel. That was seen on axes of 1 and 2 points and never on longer ones. A grid with a
#: side of up to twice that is padded here instead, at the price of one copy.
_THIN = 4


def layout(dims: int) -> torch.memory_format:
    """Channels last, in which convolutions are fastest, for 2 or 3 space axes."""
    return torch.channels_last if dims == 2 else torch.channels_last_3d


class _Wrap(torch.autograd.Function):
    """Pads the chosen axes by one cell from the opposite side, with one copy and no change of memory layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wrap: tuple[bool, ...]) -> Tensor:
        ctx.axes = [axis for axis, wraps in enumerate(wrap, 2) if wraps]
        ctx.inner = (..., *(slice(1, -1) if wraps else slice(None) for wraps in wrap))
        shape = [n + 2 if axis in ctx.axes else n for axis, n in enumerate(x.shape)]
        padded = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout(len(wrap)))
        padded[ctx.inner] = x
        for axis in ctx.axes:
            padded.select(axis, 0).copy_(padded.select(axis, -2))
            padded.select(axis, -1).copy_(padded.select(axis, 1))
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The gradient comes fresh from the one operation that read the padded tensor, so it may be changed in place.
        for axis in reversed(ctx.axes):
            gradient.select(axis, 1).add_(gradient.select(axis, -1))
            gradient.select(axis, -2).add_(gradient.select(axis, 0))
        return gradient[ctx.inner].contiguous(memory_format=layout(gradient.ndim - 2)), None


def _wrapped(x: Tensor, wrap: tuple[bool, ...]) -> Tensor:
    return _Wrap.apply(x, wrap) if any(wrap) else x


def _resized(x: Tensor, cells: Sequence[int]) -> Tensor:
    """Adds that many zeros to both ends of each space axis, or for a negative number cuts cells off."""
    return F.pad(x, [n for n in reversed(cells) for _ in range(2)]) if any(cells) else x


class _Float32Convolution(torch.autograd.Function):
    """A convolution of stride 1 that neither pass runs in TF32. Autograd's own would obey the global switch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ones, zeros = [1] * len(padding), [0] * len(padding)
        ctx.geometry = (ones, padding, ones, False, zeros, 1)  # stride, padding, dilation, transposed, extra, groups
        with full_float32(x.device):
            return torch.convolution(x, weight, bias, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        with without_tf32():
            gradients = torch.ops.aten.convolution_backward(gradient, x, weight, [len(weight)], *ctx.geometry, wanted)
        return (*gradients, None)


class Conv(nn.Module):
    """(batch, in_channels, *space) -> (batch, out_channels, *space), on the same grid unless `stride` or `up` is given.

    `stride=2` halves the grid; with `up` and `size=4` it doubles it. Beyond an edge the kernel sees zeros, or on the
    axes that `wrap` marks the opposite side. `zero` starts the weights at zero. `float32` keeps all of float32's
    digits, forwards and backwards, whatever autocast and TF32 are set to.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        size: int = 3,
        stride: int = 1,
        up: bool = False,
        zero: bool = False,
        float32: bool = False,
    ) -> None:
        super().__init__()
        standard = getattr(nn, f"ConvTranspose{dims}d" if up else f"Conv{dims}d")(in_channels, out_channels, size)
        weight = standard.weight.detach()  # with torch's initialisation
        self.weight, self.bias = nn.Parameter(weight.contiguous(memory_format=layout(dims))), standard.bias
        self.size, self.stride, self.up, self.float32 = size, stride, up, float32
        self.wrap = (False,) * dims
        self._function = getattr(F, f"conv_transpose{dims}d" if up else f"conv{dims}d")
        if zero:
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        unpadded = [0] * len(self.wrap)
        if self.size == 1:
            return self._convolve(x, unpadded)
        # A transposed convolution's padding is what it cuts from its output: 1, and 2 more for a wrapped cell.
        when_wrapped = 3 if self.up else 0
        padding = [when_wrapped if wraps else 1 for wraps in self.wrap]
        if x.is_cpu and min(x.shape[2:]) <= _THIN:
            x = _wrapped(x, self.wrap)
            if self.up:
                return _resized(self._convolve(x, unpadded), [-cells for cells in padding])
            return self._convolve(_resized(x, padding), unpadded)
        return self._convolve(_wrapped(x, self.wrap), padding)

    def _convolve(self, x: Tensor, padding: list[int]) -> Tensor:
        weight: Tensor = self.weight
        if weight.is_contiguous():
            # With a kernel of one point, or one input channel, both layouts are the same memory under other strides.
            # The gradient returns through this view with the weight's own, and DDP warns of any others.
            weight = weight.view(-1).view_as(weight)
        if self.float32:
            return _Float32Convolution.apply(x, weight, self.bias, padding)
        return self._function(x, weight, self.bias, self.stride, padding)
