"""The main jobs on public data, each as one pipeline over both nodes."""

import csv
import json
import pickle

import h5py
import numpy as np
import pytest

import datastore
from tests import commands
from tests.cluster.clients import submit
from tests.support import metrics, public, real_cifar

pytestmark = pytest.mark.cluster


def run_pipeline(folder, stages):
    (folder / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    submit(folder / "job", "--nodes", 2, "--wait", folder / "pipeline.yaml")
    return folder / "job"


def test_cifar_is_converted_trained_under_deepspeed_sampled_and_reported(tmp_path):
    (images, labels), source = real_cifar(), tmp_path / "cifar-10-batches-py"
    source.mkdir()
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for name, rows in zip(names, np.split(np.arange(4000), range(700, 4000, 700)), strict=True):
        batch = {b"data": images[rows].reshape(len(rows), -1), b"labels": labels[rows].tolist()}
        (source / name).write_bytes(pickle.dumps(batch))
    training = "engine.backend=deepspeed engine.zero=2 train.steps=16 train.warmup=2 train.validate_every=0"
    both = {"nodes": 2}
    job = run_pipeline(
        tmp_path,
        {
            "convert": {"command": f"data convert {source} {{dir}}/cifar.zarr --shard-mb 2", "resources": both},
            "train": {"command": f"train vtvfm/cifar10-cpu --store {{dir}}/cifar.zarr --out {{dir}}/run {training}"},
            "sample": {"command": "sample {dir}/run --out {dir}/samples.zarr -n 8 steps=2", "resources": both},
            "report": {"command": "report {dir}"},
        },
    )
    np.testing.assert_array_equal(datastore.open(job / "cifar.zarr").read(), images)
    losses = [step["loss"] for step in metrics(job / "run")]
    assert len(losses) == 16 and np.mean(losses[-4:]) < np.mean(losses[:4])
    assert "2 rank(s)" in commands.run("logs", job, "train").stdout
    samples = datastore.open(job / "samples.zarr").read()
    assert samples.shape == (8, 3, 32, 32) and len({sample.tobytes() for sample in samples}) == 8
    page = (job / "report.html").read_text()
    assert "16 of 16 steps" in page and "backend: deepspeed" in page and "data:image/png" in page


def test_the_jet_is_converted_trained_replayed_as_an_array_and_collected(tmp_path):
    jet = np.load(public("piv_jet/jet.npz"))
    velocity = jet["mean"] + np.tensordot(jet["coef"], jet["modes"].astype("f4"), 1)
    (tmp_path / "jet").mkdir()
    for index, frames in enumerate(np.split(velocity, 7)):  # an array shares whole recordings among its tasks
        with h5py.File(tmp_path / "jet" / f"{index}_0.h5", "w") as file:
            file["u"], file["v"], file["x"], file["y"] = frames[..., 0], frames[..., 1], jet["x_mm"], jet["y_mm"]
    store = "{dir}/jet.zarr"
    job = run_pipeline(
        tmp_path,
        {
            "convert": {"command": f"data convert {tmp_path}/jet {store} --dt 0.0005 --stride 2"},
            "split": {"command": f"data split {store} --val index=4 --test index=5,6"},
            "train": {"command": f"train streaming/default --store {store} --out {{dir}}/run train.steps=40"},
            "replay": {"command": "replay {dir}/run", "array": 2},
            "collect": {"command": "collect {dir}"},
        },
    )
    np.testing.assert_array_equal(datastore.open(job / "jet.zarr").read(), np.moveaxis(velocity, -1, 1)[..., ::2, ::2])
    with (job / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    serial = commands.run_json("replay", job / "run", "--out", tmp_path / "serial")
    assert serial["items"] == 2 and not serial["in_sample"] and {row["complete"] for row in rows} == {"True"}
    errors = {row["forecast"]: float(row["rel_l2"]) for row in rows}
    assert errors == pytest.approx({row["labels"]["forecast"]: row["values"]["rel_l2"] for row in serial["rows"]})
    assert errors["model"] > errors["repeated window"]  # RealPDE's scores rise with accuracy
