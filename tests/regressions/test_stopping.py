"""What a stopped command says to run next continues its work."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

from tests.commands import run, run_json


def stopped(arguments, under_way):
    """Stops a real command once it is under way, and gives the arguments that its message says to run next."""
    arguments = list(map(str, arguments))
    command, env = [sys.executable, "-m", "jobs", *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        while not under_way():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        message = process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1 and "stopped" in message
    return arguments if "same command again" in message else shlex.split(message.partition("with: eddyline ")[2])


def test_the_advice_after_a_stopped_overwrite_continues_the_new_run(cubes, tmp_path):
    train = ("train", "refiner/smoke", "--store", cubes, "--out", tmp_path / "my run", "train.validate_every=0")
    run(*train, "train.steps=1", "train.lr=0.5")
    log = tmp_path / "my run" / "metrics.jsonl"
    advice = stopped(
        [*train, "train.steps=99999", "--overwrite"], lambda: log.exists() and log.read_text().count("\n") > 2
    )
    done = json.loads(log.read_text().splitlines()[-1])["step"]
    assert f"Resuming from step {done} " in run(*advice, f"train.steps={done + 1}").stderr


def test_the_advice_after_a_stopped_overwrite_of_samples_keeps_the_finished_blocks(tmp_path):
    run("data", "simulate", "points", tmp_path / "moons", "shape=moons")
    run(
        "train", "vtvfm/toy", "--store", tmp_path / "moons", "--out", tmp_path / "run", "train.steps=1", "model.width=8"
    )
    sample = ("sample", tmp_path / "run", "--out", tmp_path / "samples", "steps=20")
    run(*sample, "-n", 3)
    advice = stopped([*sample, "-n", 200_000, "--overwrite"], lambda: list(tmp_path.glob(".*.parts/block-*")))
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.glob(".*.parts/block-*")}
    run(*advice, "--part", "0/1000")
    assert {file: file.stat().st_mtime_ns for file in kept} == kept
    assert run_json(*advice)["samples"] == run_json("data", "info", tmp_path / "samples")["frames"] == 200_000


def test_the_advice_after_a_stopped_overwrite_of_a_store_keeps_the_finished_shards(cubes, tmp_path):
    run("data", "export", cubes, tmp_path / "cubes")
    convert = ("data", "convert", tmp_path / "cubes", tmp_path / "out" / "store", "--shard-mb", 0.008)
    run(*convert, "--frames", "0:2")
    before = len(list((tmp_path / "out").rglob("c.*")))

    def under_way():
        return sum(name.startswith("c.") for _, _, names in os.walk(tmp_path / "out") for name in names) > before + 3

    finished = run_json(*stopped([*convert, "--overwrite"], under_way))
    assert finished["frames"] == 100 and 0 < finished["shards_written"] < finished["shards"]
