"""Faults that a release had. These tests use only commands and documented names, so they can be run against it."""

import pytest

from tests.commands import run


@pytest.fixture(scope="session")
def cubes(tmp_path_factory):
    """A store of 100 frames of 8³ forced turbulence. Copy it before changing it."""
    path = tmp_path_factory.mktemp("cubes") / "cubes.zarr"
    run("data", "simulate", "fit", path, "n=16", "stride=2", "frames=100", "spinup=0.5", "viscosity=0.03")
    return path
