"""Two-dimensional PDEs, stored as snapshots with the exact right-hand side as their tangent.

The snapshots come in runs that are evenly spaced in time, so a forecaster can train on them too.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from datastore.convert.selection import MAX_FRAMES
from datastore.convert.source import Layout
from datastore.format import splits
from datastore.format.metadata import Channel, Trajectory
from datastore.physics.simulation import Flow
from datastore.physics.spectral import SpectralGrid
from datastore.physics.stepping import runge_kutta

#: (linear, nonlinear) in ∂û/∂t = linear·û + nonlinear(û).
Equation = tuple[Tensor, Callable[[Tensor], Tensor]]
_POINTS_AT_ONCE = 1 << 16


class _Snapshots(Flow):
    n: int = Field(64, ge=8, le=2048)
    frames: int = Field(2000, gt=0, le=MAX_FRAMES)
    #: Each independent run gives this many consecutive frames, so that splits share almost no run.
    per_run: PositiveInt = 20
    seed: NonNegativeInt = 0
    #: Time before a run's first snapshot, and between its snapshots.
    spinup: NonNegativeFloat
    interval: PositiveFloat

    @abstractmethod
    def side(self) -> float:
        """The length of the periodic square."""

    @abstractmethod
    def longest_step(self) -> float:
        """The longest time step that is accurate."""

    @abstractmethod
    def equation(self, box: SpectralGrid) -> Equation:
        """The right-hand side, in Fourier space."""

    def box(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> SpectralGrid:
        return SpectralGrid((self.n,) * 2, [self.side() / self.n] * 2, dtype, device)

    def layout(self) -> Layout:
        layout = Layout("", "snapshots", self.frames, ["snapshot", "tangent"], (self.n,) * 2)
        layout.spacing, layout.periods = [self.side() / self.n] * 2, [self.n] * 2
        layout.time, layout.dt = self.spinup + self.interval * (np.arange(self.frames) % self.per_run), self.interval
        runs = [range(self.frames)[first : first + self.per_run] for first in range(0, self.frames, self.per_run)]
        layout.trajectories = [Trajectory(start=run.start, stop=run.stop) for run in runs]
        # The runs are independent, so the splits take them in order. At most two are shared, and those are cut in time.
        layout.splits = {
            name: [range(max(run.start, span.start), min(run.stop, span.stop)) for run in runs]
            for name, (span,) in splits.by_time([range(self.frames)]).items()
        }
        return layout

    def advance(self, modes: Tensor, equation: Equation, duration: float) -> Tensor:
        steps = math.ceil(duration / self.longest_step())
        for _ in range(steps):
            modes = runge_kutta(modes, equation[1], equation[0], duration / steps)
            # On the kx = 0 line a real field's modes come in conjugate pairs. Any other part is rounding error, which
            # the nonlinear term never sees and an unstable mode would amplify without limit.
            modes[..., 0] = (modes[..., 0] + modes[..., 0].flip(-1).roll(1, -1).conj()) / 2
        return modes

    def run(self, device: str) -> Iterator[np.ndarray]:
        box, random = self.box(device=device), torch.Generator().manual_seed(self.seed)
        linear, nonlinear = equation = self.equation(box)
        runs, together = -(-self.frames // self.per_run), max(1, _POINTS_AT_ONCE // self.n**2)
        for first in range(0, runs, together):
            noise = torch.randn(min(together, runs - first), self.n, self.n, generator=random).to(device)
            modes, pairs = box.forward(noise) * (box.resolved & (box.k2 > 0)), []
            for index in range(self.per_run):
                modes = self.advance(modes, equation, self.interval if index else self.spinup)
                pairs.append(box.inverse(torch.stack([modes, linear * modes + nonlinear(modes)], 1)))
            yield from torch.stack(pairs, 1).flatten(0, 1).cpu().numpy()


class Vorticity(_Snapshots):
    """Kolmogorov flow: ∂ω/∂t + u·∇ω = ν∇²ω - 0.1ω - 4cos(4y), in a box of side 2π."""

    spinup: NonNegativeFloat = 20
    interval: PositiveFloat = 1
    #: By default 20/n², which the grid resolves.
    viscosity: PositiveFloat | None = None

    def side(self) -> float:
        return 2 * math.pi

    def layout(self) -> Layout:
        layout = super().layout()
        layout.described = {"snapshot": Channel(name="snapshot", role="axial", axis="z")}
        return layout

    def longest_step(self) -> float:
        return 0.8 / self.n

    def equation(self, box: SpectralGrid) -> Equation:
        y = torch.arange(self.n).to(box.k) * (2 * math.pi / self.n)
        forcing = box.forward(-4 * (4 * y).cos()[:, None].expand(self.n, self.n))
        kx, ky = box.k
        operators = 1j * torch.stack([ky * box.inverse_k2, -kx * box.inverse_k2, kx, ky])

        def nonlinear(modes: Tensor) -> Tensor:
            u, v, dx, dy = box.inverse(operators * modes[..., None, :, :]).unbind(-3)
            return (forcing - box.forward(u * dx + v * dy)) * box.resolved

        return -(self.viscosity or 20 / self.n**2) * box.k2 - 0.1, nonlinear


class KuramotoSivashinsky(_Snapshots):
    """∂u/∂t = -∇²u - ∇⁴u - ½|∇u|², less its mean, which would only drift."""

    spinup: NonNegativeFloat = 100
    interval: PositiveFloat = 8
    #: The side of the box; by default n.
    length: PositiveFloat | None = None

    def side(self) -> float:
        return self.length or self.n

    def longest_step(self) -> float:
        # The fastest decay must be followed too, or the small scales of the tangent would be wrong.
        return min(0.1, (self.side() / self.n) ** 4 / 12)

    def equation(self, box: SpectralGrid) -> Equation:
        kept = box.resolved & (box.k2 > 0)

        def nonlinear(modes: Tensor) -> Tensor:
            slopes = box.inverse(box.gradient * modes[..., None, :, :])
            return box.forward(-0.5 * slopes.square().sum(-3)) * kept

        return (box.k2 - box.k2.square()) * kept, nonlinear
