"""A simulated stand-in for RealPDE's airfoil runs: clean, or degraded as PIV is."""

import itertools
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt
from scipy.ndimage import gaussian_filter

from datastore.convert.source import Layout
from datastore.format import splits
from datastore.format.metadata import Trajectory
from datastore.physics.lattice import CHORD, PIVOT, SPEED, VIEW, Tunnel
from datastore.physics.simulation import Flow

#: The experiment's scales: seconds per frame, metres per cell, and metres per second of free stream per unit of Re.
DT, CELL, STREAM = 0.02, 0.0017, 1.4e-5
_SPINUP_CHORDS = 6
_PATCHES, _PATCH_SHARE, _PATCH_STAYS = 40, 0.4, 0.967


class Wake(Flow):
    """One run of an aerofoil's wake for each Reynolds number and angle of attack, optionally degraded as PIV is."""

    re: list[Annotated[int, Field(ge=1000, le=100_000)]] = Field(
        default=[3750, 6300, 10125, 12675, 16500, 21600, 26700], min_length=1
    )
    aoa: list[Annotated[float, Field(ge=-25, le=25)]] = Field(default=[0, 10, 15, 20], min_length=1)
    #: Per run.
    frames: int = Field(400, gt=0, le=1_000_000)
    piv: bool = True
    seed: NonNegativeInt = 0

    def layout(self) -> Layout:
        runs = list(itertools.product(self.re, self.aoa))
        layout = Layout(
            "", "runs", len(runs) * self.frames, list("uv" if self.piv else "uvp"), (64, 128), spacing=[CELL] * 2
        )
        layout.time, layout.dt = np.tile(DT * np.arange(self.frames), len(runs)), DT
        layout.trajectories = [
            Trajectory(
                start=i * self.frames,
                stop=(i + 1) * self.frames,
                parameters={"name": f"{re}_{aoa:g}", "re": re, "aoa": aoa},
            )
            for i, (re, aoa) in enumerate(runs)
        ]
        if {12675, 21600} <= set(self.re) and 15 in self.aoa:  # the regimes that E033 holds out
            layout.splits = splits.by_parameter(layout.trajectories, ["re=12675"], ["re=21600", "aoa=15"])
        return layout

    def run(self, device: str) -> Iterator[np.ndarray]:
        for index, (re, aoa) in enumerate(itertools.product(self.re, self.aoa)):
            random = np.random.default_rng([self.seed, self.piv, index])
            tunnel, steps = Tunnel(re, aoa, random, device), max(1, round(STREAM * re * DT / CELL / SPEED))
            unit = CELL * steps / DT
            tunnel.advance(round(_SPINUP_CHORDS * CHORD / SPEED))
            units = np.array([unit, unit, unit**2], np.float32)[:, None, None]
            frames = (tunnel.advance(steps).cpu().numpy() * units for _ in range(self.frames))
            yield from _as_piv(frames, tunnel.solid[VIEW], unit * SPEED, random) if self.piv else frames


def _as_piv(
    frames: Iterator[np.ndarray], solid: np.ndarray, stream: float, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Smoothing, noise, a drifting gain, and exact zeros: the body, its shadow, and patches that come and go."""
    rows, columns = np.indices(solid.shape)
    hidden = solid | ((np.abs(columns - PIVOT[1] + 6) < 1.5) & (rows < PIVOT[0]))
    centres = random.normal((PIVOT[0], 45), (7, 20), (_PATCHES, 1, 1, 2)).transpose(3, 0, 1, 2)  # mostly near the body
    patches = np.hypot(rows - centres[0], columns - centres[1]) < random.uniform(2, 6, (_PATCHES, 1, 1))
    lost, noise, drift = random.random(_PATCHES) < _PATCH_SHARE, random.uniform(0.01, 0.024) * stream, random.normal()
    appears = (1 - _PATCH_STAYS) * _PATCH_SHARE / (1 - _PATCH_SHARE)
    for frame in frames:
        lost = random.random(_PATCHES) < np.where(lost, _PATCH_STAYS, appears)
        drift = 0.995 * drift + 0.1 * random.normal()
        seen = gaussian_filter(frame[:2], (0, 1, 1)) * (1 + 0.02 * drift) + noise * random.standard_normal(
            (2, *solid.shape)
        )
        yield np.where(hidden | patches[lost].any(0), 0, seen)
