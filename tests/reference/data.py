"""Conversion with zarr-python, and a spectral Navier-Stokes solver, as one would first write them."""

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
