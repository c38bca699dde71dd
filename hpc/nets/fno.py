"""A Fourier neural operator over (time, row, column).

Only a few modes are kept, so the transforms are small dense matrix products instead of FFTs. Complex numbers are
real pairs throughout, and channels come last.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import full_float32, wide_dtype, widened

#: The zeros added to the end of each axis, none of which is periodic. The RealPDE organisers' weights expect 6.
PADDING = 6
#: Roughly the products that the transforms take for each value of a layer's input, at the organisers' modes.
_TRANSFORM_PRODUCTS = 40


class _Transforms(NamedTuple):
    """The factors of the truncated transform. Their transposes are its inverse, with `column_back` for the columns."""

    time: Tensor
    column: Tensor
    row: Tensor
    combine: Tensor
    column_back: Tensor


def _waves(frequencies: Tensor, n: int) -> Tensor:
    """The rows e^(-2πi·k·j/n) of a Fourier transform."""
    return torch.exp(-2j * math.pi / n * frequencies.double()[:, None] * torch.arange(n))


def _as_real(matrix: Tensor) -> Tensor:
    """A complex (m, n) as the real (2, m, n, 2) that acts on pairs."""
    return torch.stack([torch.stack([matrix.real, -matrix.imag], -1), torch.stack([matrix.imag, matrix.real], -1)])


@lru_cache(maxsize=16)
def _transforms(
    shape: tuple[int, ...], modes: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> _Transforms:
    """The transform of a (time, row, column) grid to its lowest `modes`.

    Time goes first, as it shrinks the data most. The input is real, so cosines and sines of the frequencies 0..m are
    enough there; the last factor combines them into the signed frequencies -m..m-1.
    """
    (frames, rows, columns), (mt, mr, mc) = shape, modes
    time = _waves(torch.arange(mt + 1), frames)
    real_time = torch.cat([time.real, time.imag[1:]])
    combine = torch.zeros(2 * mt, 2 * mt + 1, dtype=torch.complex128)
    for row, k in enumerate([*range(mt), *range(-mt, 0)]):
        combine[row, abs(k)] = 1
        if k:
            combine.imag[row, mt + abs(k)] = math.copysign(1, k)
    column = _waves(torch.arange(mc), columns)
    row_matrix = _as_real(_waves(torch.cat([torch.arange(mr), torch.arange(-mr, 0)]), rows))
    # Each column mode also stands for its conjugate, except the mean and the Nyquist mode.
    twice = torch.where((torch.arange(mc) == 0) | (2 * torch.arange(mc) == columns), 1.0, 2.0).repeat(2)
    real_column = torch.cat([column.real, column.imag])
    factors = [real_time, real_column, row_matrix.reshape(4 * mr, -1), _as_real(combine).reshape(4 * mt, -1)]
    factors.append(real_column.T * twice / math.prod(shape))
    return _Transforms(*(factor.to(device, dtype) for factor in factors))


def _left(matrix: Tensor, x: Tensor, count: int) -> Tensor:
    """matrix @ each of `count` equal slabs of x."""
    return torch.bmm(matrix.expand(count, -1, -1), x.reshape(count, matrix.shape[1], -1))


class Layer(nn.Module):
    """norm(spectral convolution + pointwise convolution), on (batch, time, row, column, width)."""

    def __init__(self, width: int, modes: Sequence[int]) -> None:
        super().__init__()
        self.modes = tuple(modes)
        #: (time mode, row mode, column mode, in, real or imaginary, out). Signed modes run 0..m-1, -m..-1.
        self.spectral = nn.Parameter(torch.rand(2 * modes[0], 2 * modes[1], modes[2], width, 2, width) / width**2)
        self.pointwise = nn.Linear(width, width)
        self.norm: nn.Module = nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        batch, frames, rows, columns, _ = x.shape
        grid = (frames, rows, columns)
        time, column, row, combine, column_back = _transforms(grid, self.modes, x.device, wide_dtype(x))
        inputs, _, width = self.spectral.shape[3:]
        slabs, kept = batch * len(time), math.prod(self.spectral.shape[:3])
        spectrum = _left(combine, _left(row, _left(column, _left(time, x, batch), slabs * rows), slabs), batch)
        by_mode = spectrum.view(2 * batch, kept, inputs).transpose(0, 1)
        products = torch.bmm(by_mode, self.spectral.view(kept, inputs, -1)).view(kept, batch, 2, 2, width)
        # The real and imaginary parts of the input, each times both parts of the weight.
        (rr, ri), (ir, ii) = (half.unbind(2) for half in products.transpose(0, 1).unbind(2))
        mixed = torch.stack([rr - ii, ri + ir], 1)
        back = _left(column_back, _left(row.T, _left(combine.T, mixed, batch), slabs), slabs * rows)
        local = F.linear(x.flatten(0, -2), self.pointwise.weight, self.pointwise.bias)
        waves = (time.T.to(local.dtype).expand(batch, -1, -1), back.view(batch, len(time), -1))
        # In place, autograd would copy the whole gradient of the view's base.
        add = torch.baddbmm if local.requires_grad else torch.Tensor.baddbmm_
        total = add(local.view(batch, frames, -1), *waves)
        return self.norm(total.view(-1, width)).view(batch, *grid, width)

    @torch.no_grad()
    def fold(self, before: Tensor | None = None) -> None:
        """Moves the trained batch norm, and a linear map of the input given as (width, inputs), into the weights."""
        norm = self.norm
        assert isinstance(norm, nn.BatchNorm1d) and norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        self.spectral.mul_(gain)
        self.pointwise.weight.mul_(gain[:, None])
        self.pointwise.bias.sub_(norm.running_mean).mul_(gain).add_(norm.bias)
        self.norm = nn.Identity()
        if before is not None:
            self.spectral.data = torch.einsum("trcipo,ij->trcjpo", self.spectral, before).contiguous()
            self.pointwise.weight.data = self.pointwise.weight @ before


class FNO(nn.Module):
    """(batch, in_channels, time, row, column) -> (batch, out_channels, time, row, column) in float32.

    Each of the `layers` has `width` channels and keeps the lowest `modes` of the three axes; `hidden` is the width of
    the last pointwise layer. With two `heads`, the output is the first's time mean plus the second's deviation from
    its own time mean. The defaults are the RealPDE organisers' network.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int = 3,
        *,
        width: int = 64,
        modes: Sequence[int] = (4, 12, 16),
        layers: int = 4,
        hidden: int = 128,
        heads: int = 1,
    ) -> None:
        super().__init__()
        if dims != 3:
            raise ValueError(f"this FNO takes grids of 3 dimensions, not {dims}")
        self.fc0 = nn.Linear(in_channels + dims, width)  # it also sees each point's coordinates
        self.layers = nn.ModuleList(Layer(width, modes) for _ in range(layers))
        self.fc1 = nn.Linear(width, hidden)
        self.heads = nn.ModuleList(nn.Linear(hidden, out_channels) for _ in range(heads))
        self.folded = False

    def _lift(self) -> Tensor:
        """fc0 as a matrix on [inputs, 1, 0]. The 1 is 0 in the padding, as the lifted field is; the 0 aligns memory."""
        return F.pad(torch.cat([self.fc0.weight, self.fc0.bias[:, None]], 1), (0, 1))

    def fold(self) -> None:
        """For inference: the same function without norms, whose first layer transforms the inputs and not `width`."""
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            layer.fold(None if index else self._lift())
        self.folded = True

    def cost(self, space: Sequence[int]) -> tuple[float, dict[str, float]]:
        """One sample's forward FLOPs, roughly, and the values that training holds."""
        padded, width, hidden = math.prod(n + PADDING for n in space), self.fc0.out_features, self.fc1.out_features
        flops = 2 * len(self.layers) * padded * width * (width + _TRANSFORM_PRODUCTS)
        flops += 2 * math.prod(space) * width * hidden
        return flops, {"none": (4 * len(self.layers) + 4) * padded * width + 3 * math.prod(space) * hidden}

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        frames, rows, columns = x.shape[1:4]
        axes = torch.meshgrid(*(torch.linspace(0, 1, n, device=x.device) for n in x.shape[1:4]), indexing="ij")
        grid = torch.stack([*axes, torch.ones_like(axes[0])], -1).expand(len(x), -1, -1, -1, -1)
        h = F.pad(torch.cat([x, grid], -1), (0, 1, *(0, PADDING) * 3))
        if not self.folded:
            h = F.linear(h, self._lift())
        for index, layer in enumerate(self.layers):
            h = layer(F.gelu(h) if index else h)
        h = F.gelu(self.fc1(h[:, :frames, :rows, :columns].contiguous()))
        weight, bias = (torch.cat([head.get_parameter(name) for head in self.heads]) for name in ("weight", "bias"))
        with full_float32(x.device):  # rounding the output itself would show in the scores
            output = F.linear(widened(h), weight, bias)
        if len(self.heads) == 2:
            mean, fluctuation = output.chunk(2, -1)
            output = fluctuation + (mean - fluctuation).mean(1, keepdim=True)
        return output.movedim(-1, 1)
