"""The two-dimensional simulations against their plain forms."""

import itertools

import numpy as np
import pytest

from datastore.physics import lattice
from tests.reference import data as plain


@pytest.mark.parametrize("name", ["ns2d", "ks2d"])
def test_snapshots_follow_their_equation(simulate, name):
    frames = simulate(name, n=21, frames=4, spinup=1, interval=0.5).read()
    expected = plain.plane_flow(name, frames[0, 0], [0, 0.5, 0.5, 0.5], 0.02)
    assert np.linalg.norm(frames - expected) < 1e-3 * np.linalg.norm(expected)


def test_the_lattice_matches_its_plain_form():
    ours, twin = (lattice.Tunnel(7001, 12, np.random.default_rng(0), "cpu") for _ in range(2))
    states = plain.tunnel(twin.solid, 7001, (inlet.numpy() for inlet in twin._inlets))
    np.testing.assert_allclose(ours.advance(200), next(itertools.islice(states, 199, None)), atol=1e-5)
