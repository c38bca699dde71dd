"""Submission on the local scheduler, and what all schedulers share."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datastore
from hpc.engine.run import Run
from jobs import recipes
from jobs.cli.parsing import parse
from jobs.cli.pipeline import substitute
from jobs.launch.stopping import minutes
from tests import commands
from tests.support import cli, cli_json, metrics, save_cubes, until

LOCAL = ("submit", "--cluster", "local")


def test_the_refiner_pipeline_runs_to_its_report(turbulence, tmp_path):
    source = save_cubes(tmp_path / 'it\'s "raw" $(x) {seed}', datastore.open(turbulence).read())
    job, recipe = tmp_path / "50% <i>done", tmp_path / "mine.yaml"
    recipe.write_text("extends: refiner/smoke\ntrain: {steps: 3}")
    (tmp_path / "jobs.py").write_text("raise SystemExit('shadowed')")
    cli(
        *LOCAL,
        "--dir",
        job,
        "refiner",
        f"source={source}",
        f"stage1={recipe}",
        f"stage2={recipe}",
        "seeds=0,1",
        cwd=tmp_path,
    )
    recipe.write_text("edited: after submission")
    cli("status", job, "--wait")
    runs = [job / f"stage2-seed{seed}" for seed in (0, 1)]
    scores = [cli_json("evaluate", run, "--out", tmp_path / "again")["rows"][0]["values"]["rmse"] for run in runs]
    row = cli_json("collect", job)["rows"][0]
    assert (row["n"], row["values"]["rmse"], row["spread"]["rmse"]) == pytest.approx(
        (2, np.mean(scores), np.std(scores, ddof=1))
    )
    page = (job / "report.html").read_text()
    assert page.count("<h2>Training of ") == 4 and "<i>" not in page
    assert json.loads((job / "plan.json").read_text())["code"]["version"]
    assert cli_json("retry", job)["queued"] == []


def test_cancel_saves_and_a_sweep_keeps_within_the_cores(turbulence, tmp_path):
    job, train = tmp_path / "job", ("train", "refiner/smoke", "--store", turbulence, "--out", tmp_path / "runs")
    cli(*LOCAL, "--dir", job, "--sweep", "train.lr=1e-3,1e-4", "--", *train, "train.steps=99999")  # on one core
    run = tmp_path / "runs" / "train.lr=1e-3"
    until(lambda: len(metrics(run)) > 3)
    assert [row["state"] for row in cli_json("status", job)["tasks"]] == ["running", "pending"]
    assert Run(run).record.recipe["train"]["lr"] == 1e-3
    cli("cancel", job)
    assert "cancelled" in cli("status", job, "--wait", status=1).stderr
    assert Run(run).steps()[0] == len(metrics(run)) and "stopped by SIGTERM" in cli("logs", job, "train.0").stdout


def test_a_failure_is_shown_and_only_it_and_what_waited_are_retried(turbulence, tmp_path):
    fields = datastore.open(turbulence).read(0, 3)
    good, bad = save_cubes(tmp_path / "good", fields), save_cubes(tmp_path / "bad", fields * np.nan)
    stages = {
        "convert": {
            "command": f"data convert {tmp_path}/{{name}} {{dir}}/{{name}}.zarr",
            "sweep": {"name": ["good", "bad"]},
        },
        "check": {"command": "data verify {dir}/bad.zarr"},
        "aside": {"command": f"data info {turbulence}", "after": []},
    }
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": stages}))
    assert "holds NaN" in cli(*LOCAL, "--dir", tmp_path / "job", "--wait", tmp_path / "p.yaml", status=2).stderr
    assert [row["state"] for row in cli_json("status", tmp_path / "job")["tasks"]] == [
        "done",
        "failed",
        "skipped",
        "done",
    ]
    assert "holds NaN" in cli("logs", tmp_path / "job").stdout
    assert "MISSING convert.1: failed" in cli("collect", tmp_path / "job", status=1).stdout
    assert "Partial" in (tmp_path / "job" / "summary.html").read_text()
    shutil.copytree(good, bad, dirs_exist_ok=True)
    assert cli_json("retry", tmp_path / "job", "--wait")["queued"] == ["convert.1", "check"]


def test_parts_and_ranks_merge_to_the_serial_scores_and_text_stays_text(turbulence, tmp_path):
    run, settings = tmp_path / "runs" / "=cmd()", ("--split", "all", "stride=20")
    cli("train", "refiner/smoke", "--store", turbulence, "--out", run, "train.steps=2")
    serial = cli_json("evaluate", run, "--out", tmp_path / "serial", *settings)
    assert not cli_json("evaluate", run, "--part", "1/2", *settings)["complete"]
    assert "unfinished" in cli("collect", run.parent, status=1).stdout
    assert cli_json("evaluate", run, "--part", "0/2", "--nproc", 2, *settings)["rows"] == serial["rows"]
    cli("collect", run.parent)
    first = next(csv.DictReader((run.parent / "summary.csv").open()))
    assert (first["run"], first["complete"], float(first["rmse"])) == (
        "'=cmd()",
        "True",
        serial["rows"][0]["values"]["rmse"],
    )
    shutil.copytree(run, run.with_name("r0"))
    twin = shutil.copytree(run, tmp_path / "other" / "r0")
    cli("report", run.with_name("r0"), twin, "--out", tmp_path / "both.html")
    assert all(f"Training of {name}/r0<" in (tmp_path / "both.html").read_text() for name in ("runs", "other"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-- train refiner/smoke --store STORE --out run train.lrr=1", "unknown key train.lrr"),
        ("-- train refiner/smoke --store STORE", "--out"),
        ("-- train refiner/smoke --store absent --out run", "absent does not exist"),
        ("-- train refiner/smoke --store STORE --out run --overwrite", "every requeue"),
        ("--nodes 5 -- train refiner/smoke --store STORE --out run", "5 ranks"),
        ("--array 2 -- train refiner/smoke --store STORE --out run", "cannot be an array"),
        ("--sweep sed=1,2 -- train refiner/smoke --store STORE --out run", "sed is not a setting"),
        ("--nodes 2 -- data info STORE", "one task"),
        ("--time soon -- data info STORE", "not a time"),
        ("--gpus-per-node a100 -- data info STORE", "as in a100:2"),
        ("--dir run/job -- train refiner/smoke --store STORE --out run", "would hold the job folder"),
        ("-- data export STORE STORE", "also an input"),
        ("-- eddyline status job", "cannot be submitted"),
        ("refiner", "needs source=..."),
        ("refiner source=.", "stage convert: no data in"),
    ],
)
def test_everything_is_checked_before_it_is_queued(turbulence, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in commands.refusal(*LOCAL, *arguments.replace("STORE", str(turbulence)).split())
    assert not list(tmp_path.iterdir())


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1), st.booleans())
def test_any_text_survives_a_command_line(text, flag):
    words = substitute(
        ["train", "--store={s}", "--out={s}/run", *["--profile"] * flag, "--", "{s}", "a=1"], {"s": text}
    )
    job = parse(words)
    assert (job.recipe, job.store, job.profile) == (text, Path(text), flag)
    assert parse(job.words()) == job


def test_times_and_yaml(tmp_path):
    assert list(map(minutes, ("90", "1:30", "1:30:00", "1-2", "1-0:30", "0-0:0:30"))) == [90, 1.5, 90, 1560, 1470, 0.5]
    (tmp_path / "site.yaml").write_text("time: 1:30:00")
    assert "in quotes" in commands.refusal("submit", "--cluster", tmp_path / "site.yaml", "--", "doctor")
    (tmp_path / "r.yaml").write_bytes(
        "\ufeffextends: refiner/smoke\r\ntrain:\r\n  lr: 1e-5\r\n  epochs: 2\r\n".encode()
    )
    train = recipes.resolve(str(tmp_path / "r.yaml")).train
    assert (train.lr, train.steps, train.epochs, train.batch) == (1e-5, None, 2, 4)


@pytest.mark.parametrize("name", recipes.shipped())
def test_every_shipped_recipe_resolves(name):
    assert recipes.resolve(name).method == name.split("/")[0]


def test_projection_can_be_turned_off_with_a_bare_word():
    assert recipes.resolve("refiner/default", ["evaluate.project=off"]).evaluate.project == "off"


def test_quick_commands_do_not_import_torch(turbulence, tmp_path):
    cli(*LOCAL, "--dir", tmp_path, "--wait", "--", "data", "info", turbulence)
    for arguments in (
        ["--help"],
        ["data", "info", turbulence],
        ["status", tmp_path],
        ["collect", tmp_path],
        ["recipes"],
    ):
        imports = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "jobs", *arguments], capture_output=True, text=True
        ).stderr
        assert "typer" in imports and not re.search(r" (torch|zarr|xarray|pandas)\b", imports)
