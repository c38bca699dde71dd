"""Incompressible Navier-Stokes in a periodic 2D or 3D box: pseudo-spectral, dealiased by the two-thirds rule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from datastore.physics.spectral import SpectralGrid, cross
from datastore.physics.stepping import runge_kutta

#: The most that the fastest mode may turn in a step, in radians. RK4 is stable up to 2.83.
COURANT = 2.3
SOLVER_BYTES_PER_POINT = 200
_MAX_STEPS = 100_000
#: Energy held in the shells k = 1 and 2 of forced turbulence, as in JHTDB's isotropic flow.
FORCED_ENERGY = (0.30, 0.13)


class NavierStokes:
    """∂û/∂t = P(u × ω)^ - ν|k|²û, by classical Runge-Kutta with the viscous term integrated exactly."""

    def __init__(self, box: SpectralGrid, viscosity: float, forced: bool = False) -> None:
        self.box, self.viscosity, self.forced = box, viscosity, forced
        self._highest = (box.k * box.resolved).amax(box.dims, keepdim=True)
        self._resolved = box.resolved.to(box.gradient)
        self._linear = -viscosity * box.k2
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def advance(self, modes: Tensor, duration: float, max_steps: int = _MAX_STEPS) -> Tensor:
        """The coefficients (dimensions, *modes) after `duration`, in the steps that stability needs.

        They are NaN if that would be more than `max_steps`.
        """
        while duration > 0:
            needed = duration * self._steps_per_time(self._terms(modes)[0])
            if not needed < max_steps:
                return modes * math.nan
            steps = max(1, math.ceil(needed))
            dt = duration / steps
            modes = runge_kutta(modes, self.advection, self._linear, dt)
            if self.forced:
                modes = self.force(modes)
            duration = 0 if steps == 1 else duration - dt
        return modes

    def _steps_per_time(self, velocity: Tensor) -> float:
        return (velocity.abs() * self._highest).sum(0).max().item() / COURANT

    def force(self, modes: Tensor) -> Tensor:
        """Rescales the two largest shells to their fixed energies."""
        energy = self.box.shell_energy(modes)[1:3]
        return self.box.rescale(modes, (energy.new_tensor(FORCED_ENERGY) / energy).sqrt())

    def fields(self, modes: Tensor) -> Tensor:
        """The velocity components, then p, on the grid. The pressure has zero mean and solves ∇²p = -∂i∂j(ui uj)."""
        box = self.box
        u, lamb = self._terms(modes)
        head = -(box.gradient * lamb).sum(0) * box.inverse_k2  # p + ½|u|²
        pressure = (head - box.forward(0.5 * u.square().sum(0))) * self._resolved * (box.k2 > 0)
        return torch.cat([u, box.inverse(pressure)[None]])

    def advection(self, modes: Tensor) -> Tensor:
        """P(u × ω)^: the rate of change of û that advection and pressure cause."""
        return self.box.project(self._terms(modes)[1])

    def _terms(self, modes: Tensor) -> tuple[Tensor, Tensor]:
        """u on the grid, and (u × ω)^. A frame, the next step's length and its first stage all ask for the same."""
        if self._latest is None or self._latest[0] is not modes:
            box, self._latest = self.box, None
            u = box.inverse(modes)
            vorticity = box.inverse(box.curl(modes))
            lamb = cross(u, vorticity) if len(u) == 3 else torch.stack([u[1], -u[0]]) * vorticity
            self._latest = modes, u, box.forward(lamb).mul_(self._resolved)
        return self._latest[1:]


class LargeEddies(NavierStokes):
    """The same equation for flows that the grid does not resolve, on nearly all of its modes.

    It keeps a sphere of wavenumbers, whose few aliased products fall where a hyperviscosity removes them. That damps
    the last mode at the rate `damping` × its wavenumber. The whole flow is also carried along by `drift`.
    """

    #: The share of the Nyquist wavenumber that is kept.
    CUTOFF = 0.94
    #: Beyond RK4's limit, since only the damped modes pass that, and only at the fastest point.
    _COURANT = 3.2
    _ORDER = 8

    def __init__(self, box: SpectralGrid, viscosity: float, damping: float, drift: Sequence[float]) -> None:
        super().__init__(box, viscosity)
        share = self.share_of_cutoff(box)
        cutoffs = [self.CUTOFF * math.pi / step for step in box.spacing[::-1]]
        self._cutoffs, self._resolved = cutoffs, (share < 1).to(box.gradient)
        turning = torch.stack([k * speed for k, speed in zip(box.k, drift, strict=True)]).sum(0)
        self._linear = torch.complex(self._linear - damping * min(cutoffs) * share**self._ORDER, -turning)

    @classmethod
    def share_of_cutoff(cls, box: SpectralGrid) -> Tensor:
        """Each mode's wavenumber over the highest that is kept in its direction."""
        cycles = [torch.fft.fftfreq(n, device=box.k.device) for n in box.shape]
        cycles[-1] = cycles[-1][: box.k2.shape[-1]]
        return torch.stack(torch.meshgrid(*cycles, indexing="ij")).square().sum(0).sqrt() * (2 / cls.CUTOFF)

    def _steps_per_time(self, velocity: Tensor) -> float:
        squares = torch.zeros_like(velocity[0])
        for component, cutoff in zip(velocity, self._cutoffs, strict=True):
            squares.addcmul_(component, component, value=cutoff**2)
        return math.sqrt(squares.max().item()) / self._COURANT


def taylor_green(box: SpectralGrid) -> Tensor:
    """u = sin x cos y cos z, v = -cos x sin y cos z, w = 0."""
    axes = [torch.arange(n).to(box.k) * (2 * math.pi / n) for n in box.shape]
    z, y, x = torch.meshgrid(*axes, indexing="ij")
    return box.forward(torch.stack([x.sin() * y.cos() * z.cos(), -x.cos() * y.sin() * z.cos(), 0 * x]))


def random_velocity(box: SpectralGrid, seed: int) -> Tensor:
    """A solenoidal field with random phases, E(k) ~ k^(-5/3) e^(-k/8), and energy 0.6."""
    noise = torch.randn(3, *box.shape, generator=torch.Generator().manual_seed(seed)).to(box.k)
    amplitude = box.inverse_k2 ** (11 / 12) * torch.exp(-box.k2.sqrt() / 16) * box.resolved
    modes = box.project(box.forward(noise)) * amplitude
    return modes * math.sqrt(0.6 / box.shell_energy(modes).sum())
