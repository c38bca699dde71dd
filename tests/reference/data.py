"""Conversion with zarr-python, and the simulations, as one would first write them."""

import os

import numpy as np
import zarr
from scipy import fft


def to_zarr(values, path):
    """Uncompressed shards of up to 128 MiB, in chunks of whole frames, synced to the disk."""
    chunk = min(len(values), max(1, (1 << 16) // values[0].nbytes))
    shard = chunk * max(1, min(-(-len(values) // chunk), (1 << 27) // values[:chunk].nbytes))
    rest = values.shape[1:]
    zarr.create_array(path, data=values, chunks=(chunk, *rest), shards=(shard, *rest), compressors=None)
    sync(path)


def sync(path):
    for file in path.rglob("*"):
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def taylor_green(n, viscosity, dt, frames, steps):
    """(frames, u v w p, z, y, x) by RK4 with `steps` steps a frame and the two-thirds rule, in float32."""
    waves = [fft.fftfreq(n, 1 / n), fft.fftfreq(n, 1 / n), fft.rfftfreq(n, 1 / n)]
    k = np.float32(np.meshgrid(*waves, indexing="ij"))[::-1]
    k2, kept = np.square(k).sum(0), (3 * abs(k) < n).all(0)
    inverse_k2 = (k2 > 0) / np.maximum(k2, 1)

    def spectral(field):
        return fft.rfftn(field, axes=(-3, -2, -1), workers=-1) * kept

    def physical(modes):
        return fft.irfftn(modes, (n, n, n), workers=-1)

    def rate_and_head(modes):
        lamb = spectral(np.cross(physical(modes), physical(1j * np.cross(k, modes, axis=0)), axis=0))
        along = (k * lamb).sum(0) * inverse_k2
        return lamb - k * along - viscosity * k2 * modes, -1j * along

    z, y, x = np.float32(np.meshgrid(*[np.arange(n) * 2 * np.pi / n] * 3, indexing="ij"))
    modes = spectral(np.stack([np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0 * x]))
    found, h = [], dt / steps
    for frame in range(frames):
        for _ in range(steps if frame else 0):
            a = rate_and_head(modes)[0]
            b = rate_and_head(modes + h / 2 * a)[0]
            c = rate_and_head(modes + h / 2 * b)[0]
            modes = modes + h / 6 * (a + 2 * b + 2 * c + rate_and_head(modes + h * c)[0])
        u = physical(modes)
        pressure = physical((rate_and_head(modes)[1] - spectral(np.square(u).sum(0) / 2)) * (k2 > 0))
        found.append([*u, pressure])
    return np.array(found)


def plane_flow(name, start, intervals, longest_step):
    """(frames, value and tangent, y, x) of ns2d or ks2d at their defaults, by RK4 with an integrating factor."""
    n = len(start)
    ky, kx = np.float32(np.meshgrid(fft.fftfreq(n, 1 / n), fft.rfftfreq(n, 1 / n), indexing="ij"))
    kept = (3 * abs(kx) < n) & (3 * abs(ky) < n) & (kx**2 + ky**2 > 0)
    if name == "ks2d":
        kx, ky = kx * (2 * np.pi / n), ky * (2 * np.pi / n)
    k2, y = kx**2 + ky**2, np.arange(n, dtype="f4")[:, None] * (2 * np.pi / n)
    linear = k2 - k2**2 if name == "ks2d" else -20 / n**2 * k2 - 0.1

    def physical(modes):
        return fft.irfft2(modes, (n, n))

    def nonlinear(modes):
        dx, dy = physical(1j * kx * modes), physical(1j * ky * modes)
        if name == "ks2d":
            return fft.rfft2(-(dx**2 + dy**2) / 2) * kept
        stream = modes / np.maximum(k2, 1)
        return fft.rfft2(-4 * np.cos(4 * y) - physical(1j * ky * stream) * dx + physical(1j * kx * stream) * dy) * kept

    modes, found = fft.rfft2(start) * kept, []
    for interval in intervals:
        steps = int(np.ceil(interval / longest_step))
        for h in [interval / max(1, steps)] * steps:
            half = np.exp(linear * h / 2)
            a = nonlinear(modes)
            b = nonlinear(half * (modes + h / 2 * a))
            c = nonlinear(half * modes + h / 2 * b)
            d = nonlinear(half * (half * modes + h * c))
            modes = fft.rfft2(physical(half**2 * (modes + h / 6 * a) + h / 3 * half * (b + c) + h / 6 * d)) * kept
        found.append([physical(modes), physical(linear * modes + nonlinear(modes))])
    return np.array(found)


def moons(count):
    random = np.random.default_rng(0)
    angle, upper = np.pi * random.random(count), random.random((count, 1)) < 0.5
    arc = np.stack([np.cos(angle), np.sin(angle)], 1)
    return np.float32(2 * (np.where(upper, arc, [1, 0.5] - arc) - [0.5, 0.25] + random.normal(0, 0.05, (count, 2))))


def tunnel(solid, reynolds, inlets):
    """Yields (u, v, p) in the view after each step of a regularised D2Q9 lattice with a Smagorinsky closure."""
    moves = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    c = np.float32(moves)[:, ::-1]
    weights = np.float32([4 / 9, 1 / 9, 1 / 36])[np.abs(moves).sum(1), None, None]
    hermite = c[:, :, None] * c[:, None] - np.eye(2, dtype="f4") / 3
    sponge = np.clip((np.arange(solid.shape[1], dtype="f4") - 152) / 16, 0, 1) ** 2
    molecular, fluid = 0.5 + 3 * 0.1 * 40 / reynolds + sponge / 2, ~solid
    blocked = [np.roll(solid, move, (0, 1)) for move in moves]
    density, momentum = np.ones(solid.shape, "f4"), np.float32([0.1 * fluid, 0 * fluid])
    flux = momentum * momentum[:, None]
    for inlet in inlets:
        f = weights * (density + 3 * np.tensordot(c, momentum, 1) + 4.5 * np.tensordot(hermite, flux, 2))
        f = np.array([np.where(blocked[i], f[8 - i], np.roll(f[i], move, (0, 1))) for i, move in enumerate(moves)])
        density, momentum = f.sum(0), np.tensordot(c, f, (0, 0)) * fluid
        momentum[..., 0], density[:, 0] = inlet, density[:, 1]
        momentum[..., -1], density[:, -1] = momentum[..., -2], 1
        balance = momentum * momentum[:, None] / density
        stress = (np.tensordot(hermite, f, (0, 0)) - balance) * fluid
        stress[..., [0, -1]] = 0
        size = np.sqrt(np.square(stress).sum((0, 1)))
        tau = (molecular + np.sqrt(molecular**2 + 18 * 2**0.5 * 0.17**2 * size)) / 2
        flux = balance + (1 - 1 / tau) * stress
        yield (np.array([*(momentum / density), (density - 1) / 3]) * fluid)[:, 12:76, 24:152]
