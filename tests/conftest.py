import os
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import datastore
from datastore.convert import writer
from datastore.physics.simulation import simulation

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def simulate(tmp_path_factory):
    def make(flow, **values):
        path = tmp_path_factory.mktemp(flow) / f"{flow}.zarr"
        writer.write(simulation(flow, values), path)
        return datastore.open(path)

    return make


@pytest.fixture(scope="session")
def turbulence(simulate):
    """100 frames of 8³: 70 to train on, 15 to validate, 15 to test."""
    return simulate("fit", n=16, stride=2, frames=100, spinup=0.5, viscosity=0.03).path


@pytest.fixture(scope="session")
def wake(simulate):
    """Four PIV-like runs of five windows; the last two are the test split."""
    store = simulate("wake", re=[6300, 10125], aoa=[10, 20], frames=100)
    store.set_splits(
        {"train": store.trajectories[:1], "val": store.trajectories[1:2], "test": store.trajectories[2:]}, "by run"
    )
    return store.path


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Random 8×8 images in a dark and a light class."""
    from tests.support import convert

    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index in range(80):
        path = folder / "in" / ("train" if index < 60 else "test") / ("dark", "light")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((random.integers(128, size=(8, 8, 3)) + 128 * (index % 2)).astype("u1")).save(path)
    return convert(folder / "in", folder / "pictures.zarr").path


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 8 MiB."""
    folder = tmp_path / "disk"
    folder.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
