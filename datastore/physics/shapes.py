"""Generated point sets in the plane."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeInt

from datastore.convert.source import Layout
from datastore.physics.simulation import Flow


def _along(random: Generator, n: int, starts: np.ndarray, ends: np.ndarray, noise: float) -> np.ndarray:
    """Points spread evenly over line segments, whose ends are complex numbers."""
    lengths = np.abs(ends - starts)
    chosen = random.choice(len(starts), n, p=lengths / lengths.sum())
    return starts[chosen] + random.random(n) * (ends - starts)[chosen] + _noise(random, n, noise)


def _noise(random: Generator, n: int, size: float) -> np.ndarray:
    return size * (random.standard_normal(n) + 1j * random.standard_normal(n))


def _moons(random: Generator, n: int) -> np.ndarray:
    arc = np.exp(1j * np.pi * random.random(n))
    return 2 * (np.where(random.random(n) < 0.5, arc, 1 + 0.5j - arc) - 0.5 - 0.25j + _noise(random, n, 0.05))


def _swissroll(random: Generator, n: int) -> np.ndarray:
    angle = 1.5 * np.pi * (1 + 2 * random.random(n))
    return angle * np.exp(1j * angle) / 5 + _noise(random, n, 0.08)


def _checkerboard(random: Generator, n: int) -> np.ndarray:
    column = random.integers(4, size=n)
    row = 2 * random.integers(2, size=n) + column % 2
    return column + random.random(n) - 2 + 1j * (row + random.random(n) - 2)


def _lines(random: Generator, n: int) -> np.ndarray:
    heights = 1j * np.linspace(-2, 2, 5)
    return _along(random, n, heights - 2, heights + 2, 0.04)


def _tree(random: Generator, n: int) -> np.ndarray:
    starts, steps = [np.array([-2j])], [np.array([1.5j])]
    for _ in range(3):
        starts.append(np.repeat(starts[-1] + steps[-1], 2))
        steps.append(np.outer(steps[-1], 0.72 * np.exp([0.65j, -0.65j])).ravel())
    return _along(random, n, np.concatenate(starts), np.concatenate(starts) + np.concatenate(steps), 0.03)


def _star(random: Generator, n: int) -> np.ndarray:
    corners = np.tile([2.2, 0.9], 5) * 1j * np.exp(2j * np.pi * np.arange(10) / 10)
    return _along(random, n, corners, np.roll(corners, 1), 0.04)


_SHAPES: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "moons": _moons,
    "swissroll": _swissroll,
    "checkerboard": _checkerboard,
    "lines": _lines,
    "tree": _tree,
    "star": _star,
}


class Points(Flow):
    """Independent points in the plane, drawn from a named shape."""

    shape: Literal["moons", "swissroll", "checkerboard", "lines", "tree", "star"] = "moons"
    frames: int = Field(200_000, gt=0, le=10_000_000)
    seed: NonNegativeInt = 0

    def layout(self) -> Layout:
        return Layout("", "points", self.frames, ["x", "y"], ())

    def run(self, device: str) -> Iterator[np.ndarray]:
        points = _SHAPES[self.shape](np.random.default_rng(self.seed), self.frames)
        return iter(np.stack([points.real, points.imag], 1))
