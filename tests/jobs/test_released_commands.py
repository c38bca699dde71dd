"""The commands and Python examples in the manual of release 0.1, word for word, with small settings added.

Those that start ranks, queue jobs, import checkpoints or download are run by the tests of those features.
"""

import shlex
from pathlib import Path

import numpy as np
import pytest

import datastore
import hpc
from datastore.cache import Loader
from tests.commands import run
from tests.support import save_cubes

BRIEF = "model.width=8 train.steps=2 train.validate_every=2"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_lines(text):
    for line in text.strip().splitlines():
        run(*shlex.split(line))


def test_turbulence(simulate):
    save_cubes(Path("cubes"), simulate("fit", n=16, frames=110, spinup=0.5, dt=0.01).read())
    run_lines(f"""
        data convert cubes/ turbulence.zarr
        data info turbulence.zarr
        data plot turbulence.zarr
        data verify turbulence.zarr
        data export turbulence.zarr again
        train refiner/default --store turbulence.zarr --out runs/default {BRIEF} model.multipliers=[1] model.blocks=1
        evaluate runs/default
        evaluate runs/default --rounds 20 --split all stride=50
        forecast runs/default --steps 100 --out ahead.zarr
        train refiner/smoke --store turbulence.zarr --out runs/a --dry-run
        train refiner/smoke --store turbulence.zarr --out runs/a train.steps=2
        evaluate runs/a:last levels=1 substeps=1 project=end
        report runs/a
        collect runs
        recipes pipelines/refiner
        data split turbulence.zarr --fractions 0.8,0.1,0.1
    """)
    store = datastore.open("turbulence.zarr")
    loader = Loader(store, "train", limit=1 << 30, standardise=store.statistics())
    assert loader.window(3, 10, (slice(0, 16),) * 3).shape == store.read(0, 10).shape == (10, 4, 16, 16, 16)
    assert hpc.load("runs/default").forecast(store.read(0, 5)[None], steps=20).shape == (1, 20, 4, 16, 16, 16)
    assert len(datastore.open("ahead.zarr")) == 100 and Path("turbulence.png").exists()


def test_points():
    run_lines(f"""
        data simulate points moons.zarr shape=moons frames=2000
        train vtvfm/toy --store moons.zarr --out runs/moons {BRIEF}
        evaluate runs/moons samples=50 draws=2 steps=2
        evaluate runs/moons sampler=all samples=20 draws=1 steps=2 tolerance=0.1
        sample runs/moons -n 2000 --out moons.png
    """)
    assert hpc.load("runs/moons").sample(5, steps=4).shape == (5, 2) and Path("moons.png").exists()


def test_streaming():
    run_lines(f"""
        data simulate wake wake.zarr re=[12675,21600] aoa=[10,15] frames=60
        data split wake.zarr --val re=12675 --test aoa=15
        train streaming/default --store wake.zarr --out runs/stream {BRIEF}
        replay runs/stream
        replay runs/stream --trajectories re=12675,21600 adapter=e033 sigma=0.1
        export runs/stream --submission submission
    """)
    windows = datastore.open("wake.zarr").read(0, 60)[..., ::2, ::2].transpose(0, 2, 3, 1).reshape(3, 20, 32, 64, 2)
    stream, outputs = hpc.load("runs/stream").stream(adapter="e033"), []
    for window in windows[:-1]:
        forecast, lower, upper = stream.step(window)
        outputs.append([forecast.numpy(), lower.numpy(), upper.numpy()])
    stream.reset()
    np.savez("predictions.npz", **dict(zip(("prediction", "lower", "upper"), np.swapaxes(outputs, 0, 1), strict=True)))
    np.savez("targets.npz", target=windows[1:])
    assert "final" in run("score", "predictions.npz", "targets.npz", "seconds=0.02").stdout
