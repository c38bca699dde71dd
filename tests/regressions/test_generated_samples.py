"""VTV-FM's samples: constant columns, the user's own pictures, and requests that cannot be met."""

import numpy as np
import pytest
from PIL import Image

import hpc
from tests.commands import refusal, run

TINY = ["engine.precision=fp32", "engine.device=cpu", "train.steps=2", "train.validate_every=0"]


def picture_store(folder, side):
    (folder / "in").mkdir(parents=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, side, side, 3), dtype="u1")):
        (folder / "in" / "train" / "any").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "in" / "train" / "any" / f"{index}.png")
    run("data", "convert", folder / "in", folder / "store")
    return folder / "store"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generator")
    run("train", "vtvfm/smoke", "--store", picture_store(folder, 8), "--out", folder / "run", *TINY)
    return folder / "run"


@pytest.mark.parametrize("value", [0.0, 0.1, 101325.3])
def test_a_constant_column_stays_constant(tmp_path, value):
    points = np.random.default_rng(0).standard_normal((300, 3))
    points[:, 1] = value
    np.savetxt(tmp_path / "points.csv", points, delimiter=",", header="a,b,c", comments="")
    run("data", "convert", tmp_path / "points.csv", tmp_path / "store")
    run("train", "vtvfm/smoke", "--store", tmp_path / "store", "--out", tmp_path / "run", *TINY)
    samples = hpc.load(tmp_path / "run").sample(200)
    assert (samples[:, 1] == np.float32(value)).all() and samples[:, [0, 2]].std(0).min() > 0.5


def test_the_enlarged_grid_spares_a_users_picture(trained, tmp_path):
    (tmp_path / "a@4x.png").write_bytes(b"mine")
    for more in ([], ["seed=1", "--overwrite"]):
        run("sample", trained, "-n", 4, "--out", tmp_path / "a.png", *more)
        assert (tmp_path / "a@4x.png").read_bytes() == b"mine"
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_evaluating_on_another_image_size_gets_one_message(trained, tmp_path):
    message = refusal("evaluate", trained, "--store", picture_store(tmp_path, 12), "--allow-mismatch")
    assert "12×12" in message and "8×8" in message


@pytest.mark.parametrize(
    "setting",
    ["model.width=1000000", "model.multipliers=[1,100000]", "model.blocks=1000000000", "model.depth=1000000000"],
)
def test_an_absurd_generator_gets_one_message(trained, tmp_path, setting):
    command = ("train", "vtvfm/smoke", "--store", trained.parent / "store", "--out", tmp_path / "run", "--dry-run")
    assert setting.split("=")[0] in refusal(*command, setting)
