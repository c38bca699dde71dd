"""`collect` averages the seeds of one experiment, and nothing else."""

import json
import shutil

import numpy as np
import pytest

from tests.commands import run, run_json


def trained(out, store, *arguments, evaluate=()):
    """Trains and evaluates, and gives the model's first RMSE."""
    run("train", "refiner/smoke", "--store", store, "--out", out, "train.steps=2", "train.validate_every=0", *arguments)
    return run_json("evaluate", out, "--rounds", 1, *evaluate)["rows"][0]["values"]["rmse"]


def model_rows(folder):
    return [row for row in run_json("collect", folder)["rows"] if row["labels"]["forecast"] == "model"]


def assert_apart(folder, scores):
    rows = model_rows(folder)
    assert [row["n"] for row in rows] == [1] * len(scores)
    assert sorted(row["values"]["rmse"] for row in rows) == sorted(scores)
    assert len({json.dumps(row["labels"]) for row in rows}) == len(scores), "a reader can tell the rows apart"


@pytest.fixture(scope="module")
def seeds(cubes, tmp_path_factory):
    """A folder with the runs seed0 and seed1, and their scores."""
    folder = tmp_path_factory.mktemp("seeds")
    return folder, [trained(folder / f"seed{seed}", cubes, f"seed={seed}") for seed in (0, 1)]


def test_seeds_are_averaged_and_a_copied_run_counts_once(seeds, tmp_path):
    folder, scores = shutil.copytree(seeds[0], tmp_path / "runs"), seeds[1]
    shutil.copytree(folder / "seed1", folder / "seed1-backup")
    (row,) = model_rows(folder)
    assert row["n"] == 2 and row["labels"]["run"] == "seed0 + seed1"
    assert (row["values"]["rmse"], row["spread"]["rmse"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))


def test_a_run_from_other_weights_is_not_a_seed_of_one_from_scratch(cubes, seeds, tmp_path):
    shutil.copytree(seeds[0] / "seed0", tmp_path / "scratch")
    assert_apart(tmp_path, [seeds[1][0], trained(tmp_path / "tuned", cubes, "seed=1", "--init", seeds[0] / "seed1")])


def test_runs_on_other_splits_of_one_store_are_not_seeds(cubes, tmp_path):
    store = shutil.copytree(cubes, tmp_path / "store")
    first = trained(tmp_path / "runs" / "a", store)
    run("data", "split", store, "--fractions", "0.5,0.25,0.25")
    assert_apart(tmp_path / "runs", [first, trained(tmp_path / "runs" / "b", store, "seed=1")])


def test_a_run_scored_before_and_after_more_steps_has_a_row_for_each(cubes, seeds, tmp_path):
    shutil.copytree(seeds[0] / "seed0", tmp_path / "a")
    assert_apart(tmp_path, [seeds[1][0], trained(tmp_path / "a", cubes, "train.steps=4")])


def test_a_job_folder_averages_only_true_seeds_too(cubes, seeds, tmp_path):
    for name, source in (("run0", "seed0"), ("run1", "seed1"), ("run2", "seed1")):
        shutil.copytree(seeds[0] / source, tmp_path / name)
    longer = trained(tmp_path / "run3", cubes, "seed=3", "train.steps=3")
    options = ("--cluster", "local", "--dir", tmp_path / "job", "--wait", "--sweep", "seed=0,1,2,3")
    run("submit", *options, "--", "evaluate", tmp_path / "run{seed}", "--rounds", 1)
    rows = model_rows(tmp_path / "job")
    assert [row["n"] for row in rows] == [2, 1] and rows[0]["labels"] != rows[1]["labels"]
    assert [row["values"]["rmse"] for row in rows] == pytest.approx([np.mean(seeds[1]), longer])


def test_the_users_own_summary_and_report_are_kept(seeds, tmp_path):
    folder = shutil.copytree(seeds[0], tmp_path / "runs")
    theirs = [folder / name for name in ("summary.csv", "summary.json", "report.html")]
    for file in theirs:
        file.write_text("n,complete")  # columns that ours has too
    for _ in range(2):  # our own are replaced, and do not pile up
        written = [*run_json("collect", folder)["files"], run_json("report", folder)["report"]]
    assert [file.read_text() for file in theirs] == ["n,complete"] * 3
    assert [name.rpartition("/")[2] for name in written] == [
        "summary-2.csv",
        "summary-2.json",
        "summary.html",
        "report-2.html",
    ]
