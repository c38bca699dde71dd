"""Fourier operators on a periodic box.

Space is (z, y, x) or (y, x). A vector field has its components along x, y, z, in that order, on the axis before space.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor


class SpectralGrid:
    """The wavenumbers of a periodic grid, in the layout of a real FFT. Without `spacing`, each side is 2π long."""

    def __init__(
        self,
        shape: Sequence[int],
        spacing: Sequence[float] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        self.shape = tuple(shape)
        self.dims = tuple(range(-len(shape), 0))
        self.spacing = spacing = tuple(spacing or [2 * math.pi / n for n in shape])
        modes = [torch.fft.fftfreq(n, 1 / n, dtype=dtype, device=device).round() for n in shape]
        modes[-1] = modes[-1][: shape[-1] // 2 + 1].abs()
        grids = torch.meshgrid(*modes, indexing="ij")
        units = [2 * math.pi / (n * h) for n, h in zip(shape, spacing, strict=True)]
        k = torch.stack([grid * unit for grid, unit in zip(grids, units, strict=True)][::-1])
        #: Wavenumbers along x, y, z for first derivatives, (dimensions, *modes). A Nyquist mode's vanishes on the grid.
        self.k = k * torch.stack([2 * grid.abs() != n for grid, n in zip(grids, shape, strict=True)][::-1])
        self.k2 = k.square().sum(0)
        self.inverse_k2 = torch.where(self.k2 > 0, 1 / self.k2, 0)
        #: The two-thirds rule: products of these modes never alias back onto them.
        self.resolved = torch.stack([3 * grid.abs() < n for grid, n in zip(grids, shape, strict=True)]).all(0)
        #: Shells are as wide as the coarsest step in wavenumber, so that none is empty.
        self.shell_width = max(units)
        # Counted in shell widths, a mode halfway between two shells falls into the same one in any unit of length.
        relative = [unit / self.shell_width for unit in units]
        radius = torch.stack([grid * step for grid, step in zip(grids, relative, strict=True)]).square().sum(0).sqrt()
        self.shell = radius.round().long()
        self._shells = math.ceil(math.hypot(*(n // 2 * step for n, step in zip(shape, relative, strict=True)))) + 1
        self.whole_shells = int(min(math.pi / h for h in spacing) / self.shell_width + 1e-6)
        # A real FFT keeps one of each conjugate pair, except on the zero and Nyquist planes.
        self.multiplicity = torch.where((grids[-1] == 0) | (2 * grids[-1] == shape[-1]), 1.0, 2.0).to(dtype)

    # These two are complex, since torch would otherwise convert a real factor anew for every product.
    @cached_property
    def gradient(self) -> Tensor:
        """i k."""
        return 1j * self.k

    @cached_property
    def _direction(self) -> Tensor:
        return self.k / self.k.square().sum(0).sqrt().clamp_min(1e-30) + 0j

    def forward(self, field: Tensor) -> Tensor:
        """Fourier coefficients, scaled so that the zero mode is the mean."""
        return torch.fft.rfftn(field, dim=self.dims, norm="forward")

    def inverse(self, modes: Tensor) -> Tensor:
        """The field on the grid, (..., *space), that has these coefficients."""
        return torch.fft.irfftn(modes, s=self.shape, dim=self.dims, norm="forward")

    def project(self, modes: Tensor) -> Tensor:
        """Leray projection: û - k (k·û) / |k|²."""
        along = (self._direction * modes).sum(self.dims[0] - 1, keepdim=True)
        return torch.addcmul(modes, self._direction, along, value=-1)

    def curl(self, modes: Tensor) -> Tensor:
        """i k × û of (..., dimensions, *modes). In two dimensions it has one component, along z."""
        if len(self.shape) == 3:
            return cross(self.gradient, modes)
        return self.gradient[0] * modes[..., 1:, :, :] - self.gradient[1] * modes[..., :1, :, :]

    def shell_energy(self, modes: Tensor) -> Tensor:
        """½|û|² of (components, *modes), summed by shell. Over all shells it adds up to the mean of ½|u|²."""
        energy = 0.5 * (modes.real.square() + modes.imag.square()).sum(0) * self.multiplicity
        shells = energy.new_zeros(self._shells, dtype=torch.float64)
        return shells.index_add_(0, self.shell.flatten(), energy.flatten().double())

    def rescale(self, modes: Tensor, gains: Tensor) -> Tensor:
        """Multiplies shells 1, 2, ... by `gains`, and leaves the mean and the later shells alone."""
        table = torch.nn.functional.pad(gains, (1, 1), value=1).to(self.k.dtype)
        return modes * table[self.shell.clamp_max(len(table) - 1)]


def cross(a: Tensor, b: Tensor) -> Tensor:
    """a × b, shaped as b, (..., 3, z, y, x). Several times faster than torch.cross on an outer axis."""
    product, left, right = torch.empty_like(b), a.unbind(-4), b.unbind(-4)
    for i, component in enumerate(product.unbind(-4)):
        torch.mul(left[i - 2], right[i - 1], out=component).addcmul_(left[i - 1], right[i - 2], value=-1)
    return product


def derivative(field: Tensor, dim: int, spacing: float, periodic: bool) -> Tensor:
    """∂field along one axis: spectral if the axis wraps, else second-order finite differences."""
    n = field.shape[dim]
    if n == 1:
        return torch.zeros_like(field)
    if not periodic:
        return torch.gradient(field, spacing=spacing, dim=dim, edge_order=min(2, n - 1))[0]
    k = 2 * math.pi * torch.fft.rfftfreq(n, spacing, dtype=field.dtype, device=field.device)
    k[(n + 1) // 2 :] = 0  # the Nyquist mode's derivative vanishes on the grid
    modes = torch.fft.rfft(field.movedim(dim, -1))
    return torch.fft.irfft(modes * (1j * k), n).movedim(-1, dim)


def divergence(velocity: Tensor, spacing: Sequence[float], periodic: Sequence[bool]) -> Tensor:
    """∇·u of (..., dimensions, *space); `spacing` and `periodic` follow the space axes."""
    components = velocity.unbind(-len(spacing) - 1)
    terms = [derivative(u, -1 - i, spacing[-1 - i], periodic[-1 - i]) for i, u in enumerate(components)]
    return sum(terms[1:], terms[0])


def spectrum_axes(periodic: Sequence[bool], plain: Sequence[bool]) -> list[int]:
    """The space axes along which a spectrum means something, which may be none.

    They are the periodic axes. Failing those, they are the `plain` ones: evenly spaced, and not ended by a wall.
    """
    wrapping = [axis for axis, wraps in enumerate(periodic) if wraps]
    return wrapping or [axis for axis, is_plain in enumerate(plain) if is_plain]


def energy_spectrum(
    field: Tensor, spacing: Sequence[float], periodic: Sequence[bool], axes: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """(k, E(k)) of (components, *space), on the CPU, from the first shell to the last whole one.

    The transform is along the space `axes` (by default all), and E is averaged over the others. An axis that does not
    wrap gets a Hann taper of unit power, since the jump at its edge would add a false k⁻² tail.
    """
    axes = list(range(len(spacing)) if axes is None else axes)
    components = len(field)
    field = field.movedim([1 + axis for axis in axes], list(range(-len(axes), 0))).flatten(0, -len(axes) - 1)
    box = SpectralGrid(field.shape[1:], [spacing[axis] for axis in axes], field.dtype, field.device)
    field = field - field.mean(box.dims, keepdim=True)
    for dim, axis in zip(box.dims, axes, strict=True):
        if not periodic[axis]:
            taper = torch.hann_window(field.shape[dim] + 2, periodic=False, device=field.device)[1:-1]
            field = field * (taper / taper.square().mean().sqrt()).view(-1, *[1] * (-1 - dim))
    energy = box.shell_energy(box.forward(field))[1 : box.whole_shells + 1].cpu() * (components / len(field))
    return torch.arange(1, len(energy) + 1) * box.shell_width, energy / box.shell_width
