"""Forced isotropic turbulence from fluidsim, a solver that shares no code with ours, for the accuracy study.

    python -m venv fluid && fluid/bin/pip install 'fluidsim[fft]'
    fluid/bin/python tests/bench/fluidsim_flow.py FOLDER    # writes box.npz and plane.npz

The box is solved on 96³ points with hyperviscosity, and stirred at random with constant power. Every third point is
kept, without a filter, so the inertial range runs past the stored grid as it does in a strided JHTDB cutout.
fluidsim writes no pressure: it is derived here from the velocity at full resolution.

The plane is the vorticity of 2D turbulence on 192² points, made and kept in the same way.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from fluidsim.solvers.ns2d.solver import Simul as PlaneSimul
from fluidsim.solvers.ns3d.solver import Simul

SIZE, STRIDE, FRAMES, HORIZON = 96, 3, 200, 5
PLANE_SIZE, PLANE_FRAMES = 192, 600
POWER = 0.1
#: The hyperviscosity overtakes the cascade at this share of the largest wavenumber that is kept.
DISSIPATION_AT = 0.75
#: The frames are so far apart that persistence errs by this share of the field's RMS over one round.
PERSISTENCE_ERROR = 1 / 3
COMPONENTS = ("vx", "vy", "vz")


def simulation(size: int) -> Simul:
    """A box of side 2π with `size` points along each axis, which writes no files."""
    params = Simul.create_default_params()
    params.oper.nx = params.oper.ny = params.oper.nz = size
    params.oper.Lx = params.oper.Ly = params.oper.Lz = 2 * math.pi
    params.nu_8 = POWER ** (1 / 3) * (DISSIPATION_AT * size / 3) ** (2 / 3 - 8)
    params.init_fields.type = "noise"
    params.init_fields.noise.length, params.init_fields.noise.velo_max = 3.0, 2.0
    params.forcing.enable, params.forcing.type, params.forcing.forcing_rate = True, "tcrandom", POWER
    params.forcing.nkmin_forcing, params.forcing.nkmax_forcing = 1, 2
    params.forcing.key_forced = ["vt_fft", "vp_fft"]
    params.forcing.tcrandom.time_correlation = 1.0
    params.time_stepping.USE_CFL = False
    params.output.HAS_TO_SAVE = False
    params.output.periods_print.print_stdout = 0
    return Simul(params)


def advance(sim: Simul, duration: float) -> None:
    """Runs for `duration`, in equal steps that are short enough for the grid."""
    stepper = sim.time_stepping
    steps = math.ceil(duration / (1.6 / sim.params.oper.nx))
    stepper.deltat = duration / steps
    stepper.exact_linear_coefs.compute(stepper.deltat)
    for _ in range(steps):
        sim.forcing.compute()
        stepper.one_time_step_computation()
        stepper.t += stepper.deltat
        stepper.it += 1


def velocity(sim: Simul) -> np.ndarray:
    """(3, z, y, x): the components along x, y and z."""
    return np.stack([sim.state.state_phys.get_var(name) for name in COMPONENTS])


def pressure(sim: Simul) -> np.ndarray:
    """The solution of ∇²p = -∂i ∂j (ui uj)."""
    oper, u = sim.oper, velocity(sim)
    k = (oper.Kx, oper.Ky, oper.Kz)
    pairs = [(i, j) for i in range(3) for j in range(i + 1)]
    modes = -sum((1 if i == j else 2) * k[i] * k[j] * oper.fft(u[i] * u[j]) for i, j in pairs) / oper.K2_not0
    oper.dealiasing(modes)
    return oper.ifft(modes)


def refined(coarse: Simul, size: int) -> Simul:
    """The same flow on a finer grid."""
    fine = simulation(size)
    kept = np.r_[0 : coarse.params.oper.nx // 3, -(coarse.params.oper.nx // 3) + 1 : 0]
    modes = np.ix_(kept, kept, kept[kept >= 0])
    fine.state.state_spect.fill(0)
    for name in COMPONENTS:
        fine.state.state_spect.get_var(f"{name}_fft")[modes] = coarse.state.state_spect.get_var(f"{name}_fft")[modes]
    fine.state.statephys_from_statespect()
    return fine


def frame_interval(sim: Simul, field: Callable[[Simul], np.ndarray]) -> float:
    """The time between frames at which persistence has the error that is asked for."""
    start, lags, errors = field(sim), 0.015 * np.arange(31), [0.0]
    for _ in lags[1:]:
        advance(sim, lags[1])
        errors.append(np.mean((field(sim) - start) ** 2) / np.mean(start**2))
    intervals = np.arange(0.005, lags[-1] / HORIZON, 0.001)
    rounds = [np.sqrt(np.interp(dt * np.arange(1, HORIZON + 1), lags, errors).mean()) for dt in intervals]
    return round(float(np.interp(PERSISTENCE_ERROR, rounds, intervals)), 3)


def box(path: Path) -> None:
    """Saves `frames`, which is (t, channel, z, y, x) with the channels u, v, w and p, and their `dt`."""
    np.random.seed(0)
    sim = simulation(SIZE // 2)
    for _ in range(20):
        advance(sim, 1.0)
        print(f"spinning up: RMS velocity {velocity(sim).std():.3f}", flush=True)
    sim = refined(sim, SIZE)
    advance(sim, 2.0)
    dt = frame_interval(sim, velocity)
    frames = []
    for index in range(FRAMES):
        advance(sim, dt)
        frame = np.concatenate([velocity(sim), pressure(sim)[None]])
        frames.append(frame[:, ::STRIDE, ::STRIDE, ::STRIDE].astype(np.float32))
        print(f"frame {index} at intervals of {dt}: RMS velocity {frame[:3].std():.3f}", flush=True)
    np.savez(path, frames=np.stack(frames), dt=dt)


def vorticity(sim: PlaneSimul) -> np.ndarray:
    """(1, y, x)."""
    return sim.state.state_phys.get_var("rot")[None].copy()


def plane(path: Path) -> None:
    """Saves `frames`, which is (t, 1, y, x), and their `dt`. A friction at large scales ends the inverse cascade."""
    np.random.seed(0)
    params = PlaneSimul.create_default_params()
    params.oper.nx = params.oper.ny = PLANE_SIZE
    params.oper.Lx = params.oper.Ly = 2 * math.pi
    params.nu_8, params.nu_m4 = 2 * (DISSIPATION_AT * PLANE_SIZE / 3) ** -8, 0.5
    params.init_fields.type = "noise"
    params.forcing.enable, params.forcing.type, params.forcing.forcing_rate = True, "tcrandom", 1.0
    params.forcing.nkmin_forcing, params.forcing.nkmax_forcing = 3, 5
    params.forcing.tcrandom.time_correlation = 1.0
    params.time_stepping.USE_CFL = False
    params.output.HAS_TO_SAVE = False
    params.output.periods_print.print_stdout = 0
    sim = PlaneSimul(params)
    advance(sim, 20.0)
    dt, frames = frame_interval(sim, vorticity), []
    for _ in range(PLANE_FRAMES):
        advance(sim, dt)
        frames.append(vorticity(sim)[:, ::STRIDE, ::STRIDE].astype(np.float32))
    np.savez(path, frames=np.stack(frames), dt=dt)


if __name__ == "__main__":
    for make in (box, plane):
        if not (file := Path(sys.argv[1], f"{make.__name__}.npz")).exists():
            make(file)
