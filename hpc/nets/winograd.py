"""A 3³ convolution in two thirds of the multiplications, for CPUs, whose own kernels already run at the peak rate.

This is Winograd's F(2, 3) along z (Lavin and Gray, arXiv 1509.09308): each pair of output planes takes four 2D
convolutions instead of six. It doubles the rounding error. Longer tiles would save more, but lose too much in bf16.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: From a filter's three planes to the four 2D filters.
_FILTERS = ((0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (1.0, 0.0, 0.0), (0.0, 0.0, 1.0))


def pays(x: Tensor) -> bool:
    """With few channels the additions cost what is saved, and on a small grid the filters' transform does."""
    return x.is_cpu and x.shape[2] % 2 == 0 and x.shape[1] * x.element_size() >= 128 and x.shape[2:].numel() >= 16**3


def _planes(x: Tensor) -> tuple[Tensor, ...]:
    """Views of the even and the odd planes, each (batch, z, channel, y, x)."""
    return x.transpose(1, 2).unflatten(1, (-1, 2)).unbind(2)


def _difference(planes: Tensor, step: int, wraps: bool) -> Tensor:
    """Each plane's neighbour at `step` = ±1, less the plane itself."""
    result, own, other = torch.empty_like(planes), slice(None, -1), slice(1, None)
    own, other, edge = (own, other, -1) if step > 0 else (other, own, 0)
    torch.sub(planes[:, other], planes[:, own], out=result[:, own])
    result[:, edge] = planes[:, -1 - edge] - planes[:, edge] if wraps else -planes[:, edge]
    return result


def _outputs(gradient: Tensor) -> Iterator[Tensor]:
    """The gradient of each of the four products."""
    even, odd = _planes(gradient)
    yield even + odd
    yield even - odd
    yield even
    yield odd


def _inputs(x: Tensor, wraps: bool) -> Iterator[Tensor]:
    even, odd = _planes(x)
    yield odd + even
    yield odd - even
    yield _difference(odd, -1, wraps)
    yield _difference(even, 1, wraps)


def _interleaved(a: Tensor, b: Tensor, sign: int) -> Tensor:
    """The cube whose even planes are a + sign·b, and whose odd planes are a - sign·b."""
    batch, pairs, channels, *plane = a.shape
    cube = torch.empty(batch, channels, 2 * pairs, *plane, dtype=a.dtype, memory_format=torch.channels_last_3d)
    for planes, alpha in zip(_planes(cube), (sign, -sign), strict=True):
        torch.add(a, b, alpha=alpha, out=planes)
    return cube


def _filters(weight: Tensor, dtype: torch.dtype) -> Tensor:
    mixed = weight.new_tensor(_FILTERS)[:, :, None, None, None, None] * weight.permute(2, 0, 3, 4, 1)
    return mixed.sum(1).to(dtype).contiguous().movedim(-1, 2)


class Winograd(torch.autograd.Function):
    """Keeps the length of z, beyond whose ends it sees zeros or, if z `wraps`, the other end. `padding` is for y, x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, wraps: bool, padding: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.wraps, ctx.padding = wraps, padding
        terms = zip(_inputs(x, wraps), _filters(weight, x.dtype), (bias.to(x.dtype), None, None, None), strict=True)
        products = (F.conv2d(u.flatten(0, 1), w, b, 1, padding).unflatten(0, u.shape[:2]) for u, w, b in terms)
        y = _interleaved(next(products), next(products), 1)
        for planes in _planes(y):
            planes.add_(next(products))
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        geometry = ([len(weight)], [1, 1], ctx.padding, [1, 1], False, [0, 0], 1)
        of_filters, of_bias = list[Tensor](), list[Tensor]()

        def term(u: Tensor, w: Tensor, g: Tensor) -> Any:
            wanted = [ctx.needs_input_grad[0], True, not of_bias]
            du, dw, db = torch.ops.aten.convolution_backward(g.flatten(0, 1), u.flatten(0, 1), w, *geometry, wanted)
            of_filters.append(dw.to(weight.dtype))
            of_bias.append(db)
            return du.unflatten(0, u.shape[:2]) if wanted[0] else None

        # Lazily, since each term's tensors are half as large as x.
        dx, of_inputs = None, map(term, _inputs(x, ctx.wraps), _filters(weight, x.dtype), _outputs(gradient))
        if ctx.needs_input_grad[0]:
            dx = _interleaved(next(of_inputs), next(of_inputs), -1)
            for planes, step in zip(_planes(dx)[::-1], (1, -1), strict=True):
                planes.add_(_difference(next(of_inputs), step, ctx.wraps))
        else:
            list(of_inputs)  # for the filters' gradients
        dw = torch.einsum("fz,foiyx->oizyx", weight.new_tensor(_FILTERS), torch.stack(of_filters))
        return dx, dw, of_bias[0].to(weight.dtype), None, None
