"""On a real two-node Slurm, without accounting."""

import csv
import json
import os
import shutil
import time

import numpy as np
import psutil
import pytest

import datastore
from hpc.engine.run import Run
from tests.cluster.clients import ids, profile, settled, slurm, states, submit
from tests.support import (
    EDDYLINE,
    EXACT,
    assert_agree,
    assert_identical,
    cli,
    cli_json,
    convert,
    metrics,
    refused,
    save_cubes,
    until,
)

pytestmark = pytest.mark.cluster
FOUR = ("--nodes", 2, "--tasks-per-node", 2)


@pytest.fixture(scope="module")
def training(turbulence):
    return ["train", "refiner/smoke", "--store", turbulence, *EXACT, "train.batch=6"]


@pytest.fixture(scope="module")
def serial(training, tmp_path_factory):
    out = tmp_path_factory.mktemp("serial")
    cli(*training, "--out", out)
    return out


@pytest.mark.parametrize("backend", ["ddp", "deepspeed"])
def test_two_nodes_of_two_tasks_agree_with_one_process(training, serial, tmp_path, backend):
    resources = FOUR if backend == "ddp" else ("--nodes", 2, "--gpus-per-node", 2)
    submit(
        tmp_path / "job",
        *resources,
        "--wait",
        "--",
        *training,
        "--out",
        tmp_path / "run",
        f"engine.backend={backend}",
        "engine.zero=2",
    )
    assert "4 rank(s)" in cli("logs", tmp_path / "job").stdout
    assert_agree(tmp_path / "run", serial)


@pytest.mark.parametrize("backend", ["ddp", "deepspeed"])
def test_vtvfm_agrees_on_two_nodes_of_two_tasks(pictures, tmp_path, backend):
    command = ("train", "vtvfm/smoke", "--store", pictures, *EXACT, "objective.preset=full", "train.batch=10")
    submit(tmp_path / "job", *FOUR, "--", *command, "--out", tmp_path / "run", f"engine.backend={backend}")
    cli(*command, "--out", tmp_path / "serial")
    cli("status", tmp_path / "job", "--wait")
    assert_agree(tmp_path / "run", tmp_path / "serial")


def test_plain_srun_and_bare_sbatch(training, serial, tmp_path):
    cli(*training, "--out", tmp_path / "srun", program=["srun", "-N2", "-n2", *EDDYLINE])
    assert_agree(tmp_path / "srun", serial)
    line = " ".join(map(str, [*EDDYLINE, *training, "--out", tmp_path / "sbatch"]))
    slurm("sbatch", "--wait", "-N2", "-n4", "--output", tmp_path / "log", "--wrap", line)
    assert "1 rank(s)" in (tmp_path / "log").read_text()
    assert_agree(tmp_path / "sbatch", serial)


def test_a_time_out_and_a_pre_emption_end_in_the_unbroken_runs_weights(training, tmp_path):
    job, run, site = tmp_path / "job", tmp_path / "run", profile(tmp_path, time=20, signal_delay=100)
    command = [
        *training,
        "train.steps=100000",
        "train.schedule=constant",
        "train.validate_every=0",
        "train.checkpoint_every=100000",
    ]
    submit(job, "--nodes", 2, "--", *command, "--out", run, cluster=site)

    def stops():
        return [line for line in (run / "train.log").read_text().splitlines() if "stopped by" in line]

    def resumed(count):
        return (run / "train.log").read_text().count("Resuming from") == count and len(metrics(run)) > Run(run).steps()[
            0
        ] + 5

    until(lambda: len(metrics(run)) > 5, every=0.2)
    assert states(job)["train"].keys() >= {"step", "loss", "eta"}
    slurm("sbatch", "--wait", "-p", "urgent", "-N2", "--exclusive", "--output", os.devnull, "--wrap", "true")
    assert "SIGTERM" in stops()[0]
    until(lambda: resumed(1), timeout=200, every=0.2)
    # The limit is brought near only now, so that it cannot come before the pre-emption or the cancellation.
    slurm("scontrol", "update", f"JobId={ids(job)['train']}", "TimeLimit=2")
    until(lambda: "SIGUSR2" in stops()[-1], timeout=200, every=0.2)
    slurm("scontrol", "update", f"JobId={ids(job)['train']}", "TimeLimit=20")
    until(lambda: resumed(len(stops())), timeout=200, every=0.2)
    cli("cancel", job)
    assert settled(job)["train"]["state"] == "cancelled"
    log = (run / "train.log").read_text()
    for line in stops()[:-1]:
        assert f"Resuming from step {line.split('at step ')[1].split()[0]} " in log, "no finished step is lost"
    time.sleep(8)
    assert slurm("squeue", "--noheader", "--states=all", "--format=%T", "--job", ids(job)["train"]) == "CANCELLED"
    cli(*command, f"train.steps={len(metrics(run))}", "--out", tmp_path / "whole", "--nproc", 2)
    assert_identical(run, tmp_path / "whole")


def test_a_crashing_rank_fails_the_job_and_retry_finishes_the_pipeline(turbulence, tmp_path):
    job, run = tmp_path / "job", tmp_path / "run"
    stages = {
        "train": {
            "command": f"train refiner/smoke --store {turbulence} --out {run} train.steps=300",
            "resources": {"nodes": 2},
        },
        "score": {"command": f"evaluate {run}"},
        "page": {"command": "report {dir}"},
    }
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    submit(job, tmp_path / "pipeline.yaml")
    until(lambda: metrics(run), every=0.05)
    outcome = str(job / "tasks" / "train+1.json")
    (rank,) = (
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("EDDYLINE_OUTCOME") == outcome
    )
    rank.kill()
    until(
        lambda: not set(slurm("squeue", "--noheader", "--format=%i").split()) & set(ids(job).values()),
        timeout=40,
        every=0.5,
    )
    found = states(job)
    assert [row["state"] for row in found.values()] == ["failed", "skipped", "skipped"]
    assert "rank 1 was killed by SIGKILL" in found["train"]["why"]
    cli("retry", job, "--wait")
    assert "rmse" in (job / "report.html").read_text()


def test_an_array_equals_a_serial_run_and_a_killed_element_is_rerun_alone(serial, tmp_path):
    job, settings = tmp_path / "job", ("--split", "all", "stride=10")
    expected = cli_json("evaluate", serial, "--out", tmp_path / "serial", *settings)["rows"]
    hold = f'while [ "$SLURM_ARRAY_TASK_ID" = 1 ] && [ ! -e {tmp_path}/go ]; do sleep 0.2; done'
    submit(
        job,
        "--array",
        3,
        "--",
        "evaluate",
        serial,
        "--out",
        tmp_path / "parts",
        *settings,
        cluster=profile(tmp_path, setup=[hold]),
    )
    before = ids(job)
    until(lambda: [row["state"] for row in states(job).values()] == ["done", "running", "done"], every=1)
    slurm("scancel", "--signal=KILL", "--batch", before["evaluate.1"])
    settled(job)
    partial = cli("collect", job, "--json", status=1)
    assert [entry["task"] for entry in json.loads(partial.stdout)["missing"]] == ["evaluate.1"] and not json.loads(
        partial.stdout
    )["rows"]
    (tmp_path / "go").touch()
    assert cli_json("retry", job, "--wait")["queued"] == ["evaluate.1"]
    assert [name for name in before if before[name] != ids(job)[name]] == ["evaluate.1"]
    assert [row["values"] for row in cli_json("collect", job)["rows"]] == [row["values"] for row in expected]


def test_a_replay_array_equals_a_serial_replay(wake, tmp_path):
    cli("train", "streaming/smoke", "--store", wake, "--out", tmp_path / "run", "train.steps=3")
    submit(
        tmp_path / "job",
        "--array",
        3,
        "--wait",
        "--",
        "replay",
        tmp_path / "run",
        "--split",
        "all",
        "--out",
        tmp_path / "parts",
    )
    serial, collected = (
        cli_json("replay", tmp_path / "run", "--split", "all")["rows"],
        cli_json("collect", tmp_path / "job")["rows"],
    )
    for ours, theirs in zip(collected, serial, strict=True):
        assert ours["values"] | {"time": 0, "final": 0} == theirs["values"] | {"time": 0, "final": 0}


def test_conversion_over_both_nodes(turbulence, tmp_path):
    source = save_cubes(tmp_path / "in", datastore.open(turbulence).read())
    submit(tmp_path / "job", *FOUR, "--wait", "--", "data", "convert", source, tmp_path / "s", "--shard-mb", 0.05)
    store, serial = datastore.open(tmp_path / "s"), convert(source, tmp_path / "serial")
    np.testing.assert_array_equal(store.read(), serial.read())
    assert store.meta.statistics == serial.meta.statistics and store.fields.shards > 4
    said = cli("data", "convert", source, tmp_path / "t", program=["srun", "-N2", "-n2", *EDDYLINE], status=2).stderr
    assert "--mpi=pmi2" in said and not (tmp_path / "t").exists()


def test_the_refiner_pipeline_with_awkward_names(turbulence, tmp_path):
    folder = tmp_path / "a b $(touch ran) `touch ran`;"
    source = save_cubes(tmp_path / 'it\'s 100% "raw"\n$(touch ran)', datastore.open(turbulence).read())
    small = ["stage1=refiner/smoke", "stage2=refiner/smoke", "seeds=0,1", "set=train.steps=4"]
    submit(folder, "--nodes", 2, "refiner", f"source={source}", *small, cwd=tmp_path)
    cli("status", folder, "--wait")
    rows = list(csv.DictReader((folder / "summary.csv").open()))
    assert (
        rows[0]["n"] == "2"
        and float(rows[0]["rmse_std"]) > 0
        and "data:image/png" in (folder / "report.html").read_text()
    )
    assert not list(tmp_path.rglob("ran"))
    for name in ("50%", "it's", "two\nlines"):
        assert "another --dir" in refused(
            "submit", "--cluster", "slurm", "--dir", tmp_path / name, "--", "data", "info", turbulence
        )


def test_refusals_give_slurms_own_reason_and_queue_nothing(training, tmp_path):
    command = ("--dir", tmp_path / "job", "--", *training, "--out", tmp_path / "run")
    assert "--cluster" in refused("submit", *command)
    assert "invalid partition" in refused("submit", "--cluster", "slurm", "--partition", "nope", *command).lower()
    assert "configuration is not available" in refused("submit", "--cluster", "slurm", "--gpus-per-node", 3, *command)
    assert "line breaks" in refused("submit", "--cluster", "slurm", "--partition", "main\n#SBATCH -x", *command)
    site = profile(tmp_path, memory="2G", setup=["echo hello"], sbatch={"comment": "a $(b)"}, srun=["--label"])
    script = cli("submit", "--cluster", site, "--time", "1-2", "--dry-run", *command).stdout
    assert all(
        part in script for part in ("--time=1560", "--mem=2G", "\necho hello\n", "--comment='a $(b)'", "--label")
    )
    assert not (tmp_path / "job").exists()


def test_a_thousand_tasks_are_split_throttled_and_watched_with_one_query(serial, tmp_path):
    job = tmp_path / "job"
    submit(
        job,
        "--array",
        1000,
        "--throttle",
        5,
        "--",
        "evaluate",
        serial,
        cluster=profile(tmp_path, sbatch={"hold": True}),
    )
    arrays = sorted({job_id.partition("_")[0] for job_id in ids(job).values()}, key=int)
    last = slurm("scontrol", "show", "job", arrays[-1])
    assert len(arrays) == 3 and "ArrayTaskThrottle=5" in last and f"afterany:{arrays[1]}" in last
    (tmp_path / "bin").mkdir()
    for name in ("squeue", "sacct", "scontrol", "sinfo"):  # each counts its calls, and passes them on
        (tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\necho {name} >> {tmp_path}/calls\nexec {shutil.which(name)} "$@"\n'
        )
        (tmp_path / "bin" / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert "evaluate (1000 tasks)  pending" in cli("status", job, env=env).stdout
    assert len(json.loads(cli("collect", job, "--json", env=env, status=1).stdout)["missing"]) == 1000
    assert (tmp_path / "calls").read_text().split() == ["squeue"] * 2
    assert len(cli_json("cancel", job)["cancelled"]) == 1000 and cli_json("status", job)["state"] == "cancelled"
