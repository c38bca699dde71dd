"""Simulated turbulence cubes: forced isotropic turbulence, and the Taylor-Green vortex."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Self

import numpy as np
import psutil
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from datastore.convert.selection import MAX_FRAMES
from datastore.convert.source import Layout
from datastore.physics.navier_stokes import SOLVER_BYTES_PER_POINT, NavierStokes, random_velocity, taylor_green
from datastore.physics.simulation import Flow
from datastore.physics.spectral import SpectralGrid


class _Cubes(Flow):
    #: The solver's grid is n³, in a box of side 2π.
    n: int = Field(64, ge=8)
    #: Every stride-th point is stored, unfiltered, so that frames are under-resolved as JHTDB's cubes are.
    stride: PositiveInt = 1
    frames: int = Field(200, gt=0, le=MAX_FRAMES)
    dt: PositiveFloat
    viscosity: PositiveFloat
    #: Time simulated before the first stored frame.
    spinup: NonNegativeFloat

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.n % self.stride:
            raise ValueError(f"stride={self.stride} must divide n={self.n}, or the stored box would not be periodic")
        if (needed := self.n**3 * SOLVER_BYTES_PER_POINT) > psutil.virtual_memory().total:
            raise ValueError(f"n={self.n} needs about {needed / 2**30:,.0f} GiB, more than this machine has")
        return self

    @abstractmethod
    def start(self, box: SpectralGrid) -> tuple[NavierStokes, Tensor]:
        """The equation, and the Fourier coefficients (3, *modes) of the first velocity."""

    def layout(self) -> Layout:
        side = self.n // self.stride
        layout = Layout("", "cubes", self.frames, list("uvwp"), (side,) * 3, spacing=[2 * math.pi / side] * 3)
        layout.periods, layout.time = [side] * 3, self.spinup + self.dt * np.arange(self.frames)
        return layout

    def run(self, device: str) -> Iterator[np.ndarray]:
        solver, modes = self.start(SpectralGrid((self.n,) * 3, device=device))
        for frame in range(self.frames):
            modes = solver.advance(modes, self.dt if frame else self.spinup)
            yield solver.fields(modes)[:, :: self.stride, :: self.stride, :: self.stride].cpu().numpy()


class Forced(_Cubes):
    """Isotropic turbulence from random phases, whose two largest shells are held at fixed energies."""

    dt: PositiveFloat = 0.04
    viscosity: PositiveFloat = 0.006
    spinup: NonNegativeFloat = 6.0
    seed: NonNegativeInt = 0

    def start(self, box: SpectralGrid) -> tuple[NavierStokes, Tensor]:
        solver = NavierStokes(box, self.viscosity, forced=True)
        return solver, solver.force(random_velocity(box, self.seed))


class TaylorGreen(_Cubes):
    """The decaying Taylor-Green vortex, by default at a Reynolds number of 1600."""

    dt: PositiveFloat = 0.1
    viscosity: PositiveFloat = 1 / 1600
    spinup: NonNegativeFloat = 0.0

    def start(self, box: SpectralGrid) -> tuple[NavierStokes, Tensor]:
        return NavierStokes(box, self.viscosity), taylor_green(box)
