import sys

import pytest

import datastore
from tests.support import cli


@pytest.fixture(scope="session", autouse=True)
def installed():
    plugin = sys.modules.get("tests.pretend_gpu.plugin")
    if plugin is None:
        pytest.skip("the pretend GPU's tests run by themselves, with -p tests.pretend_gpu.plugin")
    if not plugin.POSSIBLE:
        pytest.skip("the pretend GPU needs a CPU build of torch")


@pytest.fixture
def card():
    """The pretend GPU, with nothing counted yet."""
    from tests.pretend_gpu.device import card

    total = card.total
    card.start_afresh()
    yield card
    card.total, card.shapes_only = total, False


@pytest.fixture(scope="session")
def simulate(tmp_path_factory):
    """In a process of its own, since every operation of torch is slow in this one."""

    def make(flow, **values):
        path = tmp_path_factory.mktemp(flow) / f"{flow}.zarr"
        cli("data", "simulate", flow, path, *(f"{key}={value}" for key, value in values.items()), "device=cpu")
        return datastore.open(path)

    return make


@pytest.fixture(scope="session")
def turbulence(simulate):
    return simulate("fit", n=16, stride=2, frames=40, spinup=0.5, viscosity=0.03).path


@pytest.fixture(scope="session")
def wake(simulate):
    """One PIV-like run, with two windows in each of val and test."""
    return simulate("wake", re=[6300], aoa=[10], frames=270).path
