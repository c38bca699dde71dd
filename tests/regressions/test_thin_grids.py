"""Training on a CPU gives the right gradients on grids that are thin in z."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.commands import run

FOUR_LEVELS = ["model.width=8", "model.multipliers=[1,2,2,4]", "model.blocks=1", "model.history=1", "model.horizon=1"]
PLAIN_STEPS = ["train.optimizer=sgd", "train.clip=0", "train.lr=0.05", "train.batch=1", "train.validate_every=0"]


@pytest.mark.parametrize(("precision", "periodic", "tolerance"), [("bf16", "none", 0.3), ("fp32", "xz", 0.01)])
def test_training_on_a_thin_grid_does_not_depend_on_onednn(tmp_path, precision, periodic, tolerance):
    random = np.random.default_rng(0)
    (tmp_path / "cubes").mkdir()
    for frame in range(10):
        for name in "uvwp":
            np.save(tmp_path / "cubes" / f"{name}_{frame:.3f}.npy", random.standard_normal((16, 32, 32), "f4"))
    run("data", "convert", tmp_path / "cubes", tmp_path / "store", "--axes", "zyx", "--periodic", periodic)
    settings = [*FOUR_LEVELS, *PLAIN_STEPS, "train.steps=3", "model.periodic=true", f"engine.precision={precision}"]

    def moved(out, onednn):
        with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
            run("train", "refiner/smoke", "--store", tmp_path / "store", "--out", out, *settings, "engine.device=cpu")
        return load_file(out / "checkpoints" / "step-3" / "model.safetensors")

    ours, plain = moved(tmp_path / "ours", True), moved(tmp_path / "plain", False)
    assert all(tensor.isfinite().all() for tensor in ours.values())
    # These weights start at zero, and so are the sums of their gradients.
    names = [name for name in plain if name.endswith("conv2.weight")]
    assert names and [n for n in names if not (ours[n] - plain[n]).norm() < tolerance * plain[n].norm()] == []
