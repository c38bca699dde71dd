"""Kills, signals, damage, full disks and non-finite numbers."""

import random
import shutil
import signal
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from datastore.common.locking import is_locked
from hpc.engine.metadata import read_metadata
from hpc.engine.run import Run, read_lines
from tests.support import assert_agree, assert_identical, finish, flip_bit, metrics, start, tensors, until

ZERO = ("engine.backend=deepspeed", "engine.zero=2")


def test_twenty_kills_end_in_the_unbroken_runs_weights(probe, serial, tmp_path):
    options = (
        "train.optimizer=adamw",
        "train.lr=0.001",
        "model.width=700",
        "train.steps=240",
        "train.checkpoint_every=4",
    )
    chance, during_saves = random.Random(0), 0
    for kill in range(20):
        target = max(Run(tmp_path).steps(), default=0) + chance.randrange(1, 8)
        started, (process,) = time.time(), probe.start(tmp_path, *options)
        if kill % 7 == 0:  # also while it starts, and tidies up after the last kill
            until(lambda: is_locked(Run(tmp_path).lock))
            time.sleep(chance.random() * 2)
        else:
            until(lambda: (tmp_path / "run.json").exists() and (tmp_path / "run.json").stat().st_mtime > started)  # noqa: B023
            until(lambda: len(metrics(tmp_path)) >= target, every=0.001)  # noqa: B023
            if kill % 2:
                until(lambda: list(tmp_path.glob("checkpoints/.partial-*")), every=0.0005)
            time.sleep(chance.random() * 0.004)
        process.kill()
        finish(process, None)
        during_saves += bool(list(tmp_path.glob("checkpoints/.partial-*")))
    assert during_saves >= 3
    probe(tmp_path, *options)
    assert_identical(tmp_path, serial(*options))
    ours, theirs = (read_metadata(run / "weights.safetensors").digest for run in (tmp_path, serial(*options)))
    assert ours == theirs and not list(tmp_path.rglob(".*"))
    assert [v["step"] for v in read_lines(tmp_path / "validation.jsonl")] == list(range(5, 241, 5))


def test_a_damaged_checkpoint_falls_back_and_says_so(probe, serial, tmp_path):
    whole = serial("train.checkpoint_every=4", "train.keep=4")
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    newest, second, third = Run(tmp_path).steps()[:3]
    flip_bit(Run(tmp_path).checkpoint(newest) / "optimizer.safetensors")
    (Run(tmp_path).checkpoint(second) / "manifest.json").write_text("")
    said = probe(tmp_path)
    assert f"step-{newest} is damaged (optimizer.safetensors" in said and f"Falling back to step-{third}" in said
    assert_identical(tmp_path, whole)
    for file in tmp_path.glob("checkpoints/step-*/model.safetensors"):
        file.unlink()
    assert "no intact checkpoint" in probe(tmp_path, status=2)


def test_a_full_disk_loses_no_checkpoint(probe, serial, small_disk):
    options, run = ("model.width=300", "train.checkpoint_every=5", "train.keep=1"), small_disk / "run"
    probe(run, *options, "evaluate.at=7", status=1)
    kept = Run(run).steps()
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 500_000))
    said = probe(run, *options, status=1)
    assert "No space left" in said and "Traceback" not in said
    assert Run(run).steps() == kept and not any(map(Run(run).damage, kept))
    (small_disk / "filler").unlink()
    probe(run, *options)
    assert_identical(run, serial(*options))


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT"])
def test_a_signal_to_the_launcher_stops_all_ranks_with_a_save(turbulence, tmp_path, name):
    process = start(
        "train", "refiner/smoke", "--store", turbulence, "--out", tmp_path, "--nproc", 2, "train.steps=99999"
    )
    until(lambda: len(metrics(tmp_path)) > 2)
    process.send_signal(getattr(signal, name))
    assert finish(process, 1).stderr.count(f"stopped by {name}") == 1
    assert Run(tmp_path).steps()[0] == len(metrics(tmp_path))


def test_a_deadline_stops_in_time(probe, tmp_path):
    said = probe(tmp_path, "--time-limit", "0:05", "evaluate.step_seconds=0.3", "train.steps=999", ranks=2, status=1)
    assert "stopped by the deadline" in said and Run(tmp_path).steps()[0] == len(metrics(tmp_path)) < 7


def test_a_long_fit_is_rank_0s_alone_outlasts_the_timeout_and_obeys_any_ranks_signal(probe, tmp_path):
    run, options = tmp_path / "run", (f"evaluate.trace={tmp_path}", "evaluate.fit_seconds=999", "engine.timeout=10")
    processes = probe.start(run, *options, ranks=2)
    until((tmp_path / "fitted-0").exists)
    time.sleep(11)
    processes[1].send_signal(signal.SIGUSR1)
    assert "stopped by SIGUSR1 before the first step" in finish(processes[0], 1, timeout=30).stderr
    finish(processes[1], 1)
    assert not run.exists() and not (tmp_path / "fitted-1").exists()


def test_validation_is_interruptible_and_then_completed(probe, serial, tmp_path):
    run, slow = (
        tmp_path / "run",
        ("evaluate.validation_seconds=0.2", "evaluate.validations=9999", f"evaluate.trace={tmp_path}"),
    )
    processes = probe.start(run, *slow, ranks=2)
    until((tmp_path / "validated-1").exists)
    processes[1].send_signal(signal.SIGTERM)
    assert all("stopped by SIGTERM at step 5" in finish(p, 1, timeout=30).stderr for p in processes[:1])
    finish(processes[1], 1)
    assert read_lines(run / "validation.jsonl") == []
    probe(run)
    ours, theirs = ([v["error"] for v in read_lines(r / "validation.jsonl")] for r in (run, serial()))
    assert ours == pytest.approx(theirs, rel=1e-4) and len(ours) == 4


@pytest.mark.parametrize("backend", [(), ZERO])
def test_non_finite_steps_are_skipped_by_all_ranks(probe, serial, tmp_path, backend):
    faults = ("evaluate.nan_loss=[3]", "evaluate.nan_gradient=[4,9]", "train.checkpoint_every=1", "train.keep=20")
    said = probe(tmp_path, *faults, *backend, ranks=2)
    assert "Step 3 was skipped: the loss on rank 1" in said and "Step 9 was skipped: the gradient" in said
    assert [m["step"] for m in metrics(tmp_path) if "skipped" in m] == [3, 4, 9]
    for part in ("model", "ema", "optimizer"):
        before, after = tensors(tmp_path, part, 2), tensors(tmp_path, part, 4)
        assert all(torch.equal(before[name], after[name]) for name in before)
    torch.testing.assert_close(tensors(tmp_path), tensors(serial(*faults)))


def test_lasting_non_finite_steps_stop_the_run_and_spare_batch_norm(probe, tmp_path):
    said = probe(tmp_path, "model.norm=true", "evaluate.nan_loss=[6,7,8,9,10]", "train.checkpoint_every=1", status=1)
    assert "the loss on rank 0 is not finite at step 10" in said and "Traceback" not in said
    assert all(t.isfinite().all() for file in tmp_path.rglob("*.safetensors") for t in load_file(file).values())
    assert tensors(tmp_path)["layers.1.num_batches_tracked"] == 5


@pytest.mark.parametrize("act", ["raise", "SIGSTOP"])
def test_a_dead_or_hung_rank_ends_the_others(probe, tmp_path, act):
    first, second = probe.start(tmp_path, "evaluate.at=3", f"evaluate.act={act}", "engine.timeout=8", ranks=2)
    said = finish(first, 1, timeout=60).stderr
    assert "lost contact with another rank" in said and "Traceback" not in said
    if act == "SIGSTOP":
        second.kill()
    assert ("planted failure" in finish(second, None).stderr) == (act == "raise")


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_nproc_leaves_no_rank_behind(turbulence, tmp_path, victim):
    process = start(
        "train", "refiner/smoke", "--store", turbulence, "--out", tmp_path, "--nproc", 2, "train.steps=99999"
    )
    until(lambda: metrics(tmp_path))
    ranks = sorted(psutil.Process(process.pid).children(), key=lambda rank: rank.environ()["RANK"])
    assert not any(rank.children() for rank in ranks), "batches are made on threads, never in forked workers"
    (ranks[1] if victim == "rank" else process).kill()
    said = finish(process, None, timeout=30).stderr  # returns once every rank has closed the pipe
    assert ("error: rank 1 was killed by SIGKILL" in said) == (victim == "rank") and "lost contact" not in said


def test_a_live_run_is_refused_and_a_dead_ones_lock_is_not(probe, serial, tmp_path):
    (process,) = probe.start(tmp_path, "evaluate.at=12", "evaluate.act=SIGSTOP", "train.checkpoint_every=5")
    until(lambda: len(metrics(tmp_path)) == 11)
    assert f"another process (process {process.pid}" in probe(tmp_path, status=2)
    process.kill()
    finish(process, None)
    probe(tmp_path)
    assert_agree(tmp_path, serial())
