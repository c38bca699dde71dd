"""Lattice-Boltzmann flow past a NACA4418 airfoil: D2Q9 with a Smagorinsky closure, in lattice units."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from matplotlib.path import Path as Polygon
from torch import Tensor

SPEED, CHORD = 0.1, 40
GRID = (88, 168)
#: The part of the lattice that is recorded, 64 × 128, and the airfoil's pivot within it as (row, column).
VIEW, PIVOT = (slice(12, 76), slice(24, 152)), (30, 20)
_MOVES = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, -1), (-1, 1)]  # (y, x)
_OPPOSITE = [_MOVES.index((-y, -x)) for y, x in _MOVES]
_WEIGHTS = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4
_SMAGORINSKY = 0.17
_GUST_STEPS, _GUST_SIZE = 20, 0.1


def airfoil(angle: float) -> np.ndarray:
    """Which cells of the lattice are solid, with the nose raised by `angle` degrees about the quarter chord."""
    s = (1 - np.cos(np.linspace(0, np.pi, 60))) / 2
    thickness = 0.9 * (0.2969 * s**0.5 - 0.126 * s - 0.3516 * s**2 + 0.2843 * s**3 - 0.1015 * s**4)
    camber = 0.04 * (1 - ((s - 0.4) / np.where(s < 0.4, 0.4, 0.6)) ** 2)
    normal = 1j * np.exp(1j * np.arctan(np.gradient(camber, s)))
    line = s - 0.25 + 1j * camber
    outline = np.concatenate([line + thickness * normal, (line - thickness * normal)[::-1]])
    outline = (
        outline * CHORD * np.exp(-1j * math.radians(angle)) + PIVOT[1] + VIEW[1].start + 1j * (PIVOT[0] + VIEW[0].start)
    )
    cells = np.indices(GRID)[::-1].reshape(2, -1).T
    return Polygon(np.column_stack([outline.real, outline.imag])).contains_points(cells).reshape(GRID)


class Tunnel:
    """Periodic across the stream, with a gusty inlet and an outlet damped by viscosity."""

    def __init__(self, reynolds: float, angle: float, random: np.random.Generator, device: str) -> None:
        self._random, self.solid = random, airfoil(angle)
        y, x = torch.tensor(_MOVES, dtype=torch.float32, device=device).T
        weights = torch.tensor(_WEIGHTS, device=device)
        # The moments that matter, and the matrix that rebuilds the nine populations from them. Keeping only these
        # regularises the collision, which is what keeps it stable at such a low viscosity.
        self._moments = torch.stack([x * 0 + 1, x, y, x * x - 1 / 3, y * y - 1 / 3, x * y])
        self._rebuild = (self._moments * weights).T * weights.new_tensor([1, 3, 3, 4.5, 4.5, 9])
        cell, solid = np.arange(math.prod(GRID)).reshape(GRID), self.solid
        sources = [
            np.where(np.roll(solid, move, (0, 1)), cell + back * cell.size, np.roll(cell, move, (0, 1)) + i * cell.size)
            for i, (move, back) in enumerate(zip(_MOVES, _OPPOSITE, strict=True))
        ]
        self._sources = torch.from_numpy(np.stack(sources).ravel()).to(
            device, torch.int32
        )  # streaming, with bounce-back
        sponge = np.clip((np.arange(GRID[1]) - VIEW[1].stop) / (GRID[1] - VIEW[1].stop), 0, 1) ** 2
        self._tau = torch.tensor(0.5 + 3 * SPEED * CHORD / reynolds + 0.5 * sponge, dtype=torch.float32, device=device)
        self._fluid = torch.from_numpy(~solid).to(device, torch.float32)
        self._state = torch.zeros(6, *GRID, device=device)
        self._state[0], self._state[1], self._state[3] = 1, SPEED * self._fluid, SPEED**2 * self._fluid
        self._inlets = self._gusts()

    def _gusts(self) -> Iterator[Tensor]:
        """Inlet velocities (2, y) for each step: the free stream, and a few random waves that wander."""
        waves = np.exp(2j * np.pi * np.outer(np.arange(1, 6), np.arange(GRID[0])) / GRID[0])
        amplitudes, before = np.zeros((2, 5), complex), torch.zeros(2, GRID[0]).to(self._state)
        while True:
            amplitudes = 0.9 * amplitudes + 0.44 * (self._random.standard_normal((2, 5, 2)) @ [1, 1j])
            after = torch.from_numpy((amplitudes @ waves).real * SPEED * _GUST_SIZE / 5**0.5).to(self._state)
            after[0] *= 0.3
            for step in range(_GUST_STEPS):
                yield torch.lerp(before, after, step / _GUST_STEPS) + before.new_tensor([[SPEED], [0]])
            before = after

    def advance(self, steps: int) -> Tensor:
        """(u, v, p) in the view after `steps`, with p = (ρ - 1)/3."""
        for _ in range(steps):
            populations = (self._rebuild @ self._state.flatten(1)).flatten().index_select(0, self._sources)
            state = (self._moments @ populations.view(9, -1)).view_as(self._state)
            state[1:3] *= self._fluid
            state[1:3, :, 0], state[0, :, 0] = next(self._inlets), state[0, :, 1]
            state[1:3, :, -1], state[0, :, -1] = state[1:3, :, -2], 1
            velocity = state[1:3] / state[0]
            balance = torch.cat([state[1:3] * velocity, state[1:2] * velocity[1:]])
            stress = state[3:].sub_(balance).mul_(self._fluid)
            stress[..., 0] = stress[..., -1] = 0
            size = torch.addcmul(stress[0].square().add_(stress[1].square()), stress[2], stress[2], value=2).sqrt_()
            tau = size.mul_(18 * 2**0.5 * _SMAGORINSKY**2).add_(self._tau.square()).sqrt_().add_(self._tau).div_(2)
            stress.mul_(1 - 1 / tau).add_(balance)
            self._state = state
        fields = torch.cat([self._state[1:3] / self._state[0], (self._state[:1] - 1) / 3]) * self._fluid
        return fields[:, VIEW[0], VIEW[1]]
