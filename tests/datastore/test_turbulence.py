import math

import numpy as np
import pytest
import torch

from datastore import InputError, Store
from datastore.common.errors import Stopped
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.source import Layout
from datastore.physics.navier_stokes import FORCED_ENERGY, NavierStokes
from datastore.physics.spectral import SpectralGrid, derivative, divergence, energy_spectrum, spectrum_axes
from tests.reference.data import taylor_green
from tests.support import public


def test_taylor_green_matches_the_published_curves(simulate):
    reference = np.loadtxt(public("tgv_re1600/spectral_Re1600_512.gdiag"))
    store, box = simulate("tgv", n=64, dt=0.25, frames=25), SpectralGrid((64,) * 3)
    for frame, t in enumerate(store.per_frame("time")):
        modes = box.forward(torch.from_numpy(store.read(frame, frame + 1)[0, :3]))
        _, energy, _, enstrophy = reference[round(100 * t)]
        assert box.shell_energy(modes).sum() == pytest.approx(energy, rel=0.005)
        assert t > 3 or box.shell_energy(box.curl(modes)).sum() == pytest.approx(enstrophy, rel=0.01)


def test_the_solver_matches_its_plain_form(simulate):
    store = simulate("tgv", n=15, frames=6, dt=0.1, viscosity=0.01)
    np.testing.assert_allclose(store.read(), taylor_green(15, 0.01, 0.1, 6, 2), atol=1e-5)


def test_forced_turbulence_is_solenoidal_and_its_pressure_solves_poisson(simulate):
    store, box = simulate("fit", n=32, frames=2, spinup=1, viscosity=0.02), SpectralGrid((32,) * 3, dtype=torch.float64)
    *u, p = torch.from_numpy(store.read()[1]).double()

    def d(field, component):
        return derivative(field, -1 - component, store.spacing[0], True)

    source = -sum(d(u[i], j) * d(u[j], i) for i in range(3) for j in range(3))
    source = box.inverse(box.forward(source) * box.resolved)
    assert (sum(d(d(p, i), i) for i in range(3)) - source).norm() < 1e-4 * source.norm()
    assert divergence(torch.stack(u), store.spacing, store.periodic).abs().max() < 1e-4
    np.testing.assert_allclose(box.shell_energy(box.forward(torch.stack(u)))[1:3], FORCED_ENERGY, rtol=1e-4)
    strided = simulate("fit", n=32, stride=2, frames=2, spinup=1, viscosity=0.02)
    np.testing.assert_array_equal(strided.read(), store.read()[..., ::2, ::2, ::2])


def test_derivatives_and_spectra_of_one_mode():
    x = torch.arange(32) * (2 * math.pi / 32)
    wave = (3 * x).sin().expand(32, 32, 32)
    torch.testing.assert_close(derivative(wave, -1, x[1].item(), True)[0, 0], 3 * (3 * x).cos(), atol=1e-4, rtol=0)
    torch.testing.assert_close(derivative(x.square(), 0, x[1].item(), False), 2 * x, atol=1e-4, rtol=0)
    k, energy = energy_spectrum(wave[None], [2 * math.pi / 32] * 3, [True] * 3)
    assert k[energy.argmax()] == pytest.approx(3) and energy.sum() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("values", "message"), [({"stride": 5}, "divide"), ({"n": 99999}, "GiB"), ({"nu": 1}, "unknown key nu")]
)
def test_bad_settings(simulate, values, message):
    with pytest.raises(InputError, match=message):
        simulate("fit", **values)


def test_an_interrupted_simulation_is_never_spliced_from_two_attempts(tmp_path):
    """Another node rounds in another way, and a chaotic flow then takes another course."""

    def attempt(value, stop_after):
        made = []

        def frames():
            while True:
                made.append(value)
                yield np.full((1, 128, 128), value)

        origin = Computed("a flow", Layout("", "snapshots", 6, ["u"], (128, 128)), frames)
        job = writer.WriteOptions(shard_bytes=1 << 16, stop=lambda: "TERM" if len(made) >= stop_after else None)
        writer.write(origin, tmp_path / "s", job)

    with pytest.raises(Stopped, match="3 of 6 shards"):
        attempt(1, 3)
    attempt(2, 99)
    assert (Store(tmp_path / "s").read() == 2).all()


def test_a_spectrum_along_some_axes_is_averaged_over_the_others():
    x, heights = torch.arange(16) * math.pi / 8, torch.linspace(0, 1, 5)[:, None]
    field = (heights * (3 * x).sin() + 7 * heights**2).expand(1, 6, 5, 16)
    axes = spectrum_axes([False, False, True], [True, False, True])
    k, energy = energy_spectrum(field, [1, 1, math.pi / 8], [False, False, True], axes)
    assert axes == [2] and k[energy.argmax()] == 3
    assert energy.sum().item() == pytest.approx(heights.square().mean().item() / 4, rel=1e-5)
    assert spectrum_axes([False] * 2, [False, True]) == [1] and spectrum_axes([False] * 2, [False] * 2) == []


def test_the_solver_in_two_dimensions_is_the_one_in_three_on_a_flat_flow():
    plane, box = SpectralGrid((12, 16)), SpectralGrid((4, 12, 16))
    noise = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))
    modes = plane.project(plane.forward(noise)) * plane.resolved
    flat = torch.cat([plane.inverse(modes), torch.zeros(1, 12, 16)])[:, None].expand(3, 4, 12, 16)
    small, large = NavierStokes(plane, 0.01), NavierStokes(box, 0.01)
    expected = large.fields(large.advance(box.forward(flat), 0.5))[[0, 1, 3], 0]
    torch.testing.assert_close(small.fields(small.advance(modes, 0.5)), expected, atol=1e-5, rtol=0)
