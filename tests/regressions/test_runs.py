"""Runs lose no file of the user's, and unlike things are never taken to be the same."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open

import datastore
import hpc
from tests.commands import refusal, run, run_json

TINY = ["model.width=4", "model.multipliers=[1]", "train.batch=1", "train.steps=2", "engine.precision=fp32"]


def train(store, out, *more):
    return ("train", "refiner/smoke", "--store", store, "--out", out, *TINY, *more)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def step_of(weights):
    with safe_open(weights, "numpy") as file:
        return json.loads(file.metadata()["eddyline"])["step"]


@pytest.fixture(scope="module")
def files(cubes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "cubes"
    run("data", "export", cubes, folder)
    return folder


@pytest.fixture(scope="module")
def trained(cubes, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run(*train(cubes, out))
    return out


@pytest.mark.parametrize("overwrite", [(), ("--overwrite",)])
@pytest.mark.parametrize("record", ['{"tool": "other"}', "[1, 2]", '{"eddyline_format": 1}', "not JSON"])
def test_another_tools_run_json_does_not_make_a_folder_ours(cubes, tmp_path, record, overwrite):
    for name in ("checkpoints/epoch-3.ckpt", "evaluations/table.csv", "tensorboard/events", "metrics.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("theirs")
    (tmp_path / "run.json").write_text(record)
    before = contents(tmp_path)
    assert "is not a run" in refusal(*train(cubes, tmp_path, *overwrite))
    assert contents(tmp_path) == before


def test_overwriting_a_run_keeps_what_the_user_put_in_it(cubes, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    scored = run_json("evaluate", out)["path"]
    mine = [out / name for name in ("notes.txt", "evaluations/paper.json", "previews/mine.png", "checkpoints/why.txt")]
    for path in (*mine, out / "report.html"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with (out / "config.yaml").open("a") as file:
        file.write("# the settings of figure 3\n")
    before = contents(out)
    run(*train(cubes, out, "train.steps=1", "--overwrite"))
    assert all(contents(out).get(path) == before[path] for path in (*mine, out / "report.html", out / "config.yaml"))
    assert [path.name for path in out.glob("checkpoints/step-*")] == ["step-1"] and not (out / scored).exists()


def test_pruning_spares_a_checkpoint_with_a_users_file_in_it(cubes, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "checkpoints/step-2/converted.onnx").write_text("mine")
    run(*train(cubes, out, "train.steps=5", "train.keep=1", "train.checkpoint_every=1", "train.validate_every=0"))
    assert (out / "checkpoints/step-2/converted.onnx").read_text() == "mine"
    assert not (out / "checkpoints/step-3").exists()
    assert "did not write" in refusal(*train(cubes, out, "--overwrite"))


def test_a_training_frame_is_known_in_whatever_store(files, trained, tmp_path):
    for name, frames, expected in (("seen", "0:70", True), ("unseen", "70:100", False)):
        run("data", "convert", files, tmp_path / name, "--frames", frames, "--axes", "zyx", "--periodic", "xyz")
        for split in ("test" if expected else "all", "train"):
            scored = run_json("evaluate", trained, "--store", tmp_path / name, "--split", split, "stride=40")
            assert scored["in_sample"] == expected


def test_a_store_that_has_changed_is_scored_again_and_said_to_have(files, tmp_path):
    source, store = shutil.copytree(files, tmp_path / "cubes"), tmp_path / "store"
    convert = ("data", "convert", source, store, "--axes", "zyx", "--periodic", "xyz", "--overwrite")
    run(*convert)
    run(*train(store, tmp_path / "run"))
    before = run_json("evaluate", tmp_path / "run")
    for file in source.iterdir():
        np.save(file, np.load(file)[:, ::-1])
    run(*convert)
    after = run_json("evaluate", tmp_path / "run")
    assert after["rows"] != before["rows"]
    assert "has changed since" in " ".join(after["notes"]) and "has changed" not in " ".join(before["notes"])
    assert "holds a different run" in refusal(*train(store, tmp_path / "run", "train.steps=3"))


def test_a_second_stage_is_not_resumed_on_a_first_that_was_trained_again(cubes, trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    second = train(cubes, tmp_path / "second", "--init", first)
    run(*second)
    assert "Resuming" in run(*second).stderr
    run(*train(cubes, first, "train.lr=0.01", "--overwrite"))
    assert "--init: it started from the weights" in refusal(*second)
    shutil.rmtree(first)
    assert "Resuming" in run(*second).stderr, "a run needs nothing more of its parent"


def test_a_run_extended_without_validation_publishes_its_newest_weights(cubes, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    run(*train(cubes, out, "train.steps=5", "train.validate_every=0"))
    assert step_of(out / "weights.safetensors") == 5


def test_damaged_samples_are_drawn_again(tmp_path):
    run("data", "simulate", "points", tmp_path / "points", "frames=100")
    run("train", "vtvfm/smoke", "--store", tmp_path / "points", "--out", tmp_path / "run", "train.steps=1")
    sample = ("sample", tmp_path / "run", "--out", tmp_path / "samples")
    run(*sample)
    whole = datastore.open(tmp_path / "samples").read()
    (shard,) = (tmp_path / "samples").glob("fields/c*")
    shard.write_bytes(shard.read_bytes()[:-9])
    run(*sample)
    np.testing.assert_array_equal(datastore.open(tmp_path / "samples").read(), whole)


def test_a_forecast_follows_its_sources_corrected_time_step(files, trained, tmp_path):
    forecast = ("forecast", trained, "--store", tmp_path / "source", "--allow-mismatch", "--steps", 2, "--out")
    for dt in (0.04, 0.08):
        run("data", "convert", files, tmp_path / "source", "--frames", ":6", "--dt", dt, "--overwrite")
        run(*forecast, tmp_path / "ahead")
        assert datastore.open(tmp_path / "ahead").dt == pytest.approx(dt)


def test_load_takes_torchs_own_names(trained):
    for precision in ("float32", "fp32", torch.float32):
        assert hpc.load(trained, device=torch.device("cpu"), precision=precision).compute_dtype == torch.float32
    for wrong in ({"device": "gpu"}, {"precision": "double"}):
        with pytest.raises(datastore.InputError):
            hpc.load(trained, **wrong)
