"""What a run accepts, records and keeps."""

import json
import shutil
import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import datastore
import hpc
from hpc.engine.batching import share
from hpc.engine.devices import choose_device
from hpc.engine.metadata import read_metadata
from hpc.engine.placement import Placement, gpu_index
from hpc.engine.randomness import shuffled
from hpc.engine.run import Run, read_lines
from jobs.launch.environment import slurm_port
from tests.commands import refusal, run, run_json
from tests.hpc.probe import SAMPLES
from tests.support import EXACT, cli, cli_json, flip_bit, metrics, refused, tensors


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 30), st.integers(0, 99))
def test_a_step_does_not_depend_on_how_its_batch_is_shared(batch, ranks, samples, step):
    def draw(slots):
        return shuffled(1, step, slots, batch, samples)

    parts = [share(range(batch), rank, ranks) for rank in range(ranks)]
    np.testing.assert_array_equal(np.concatenate([draw(part) for part in parts if part]), draw(range(batch)))
    stream = np.concatenate([shuffled(1, s, range(batch), batch, samples) for s in range(samples)])
    assert (np.sort(stream.reshape(batch, samples)) == np.arange(samples)).all()


def test_no_sample_is_repeated_or_skipped_when_the_rank_count_changes(probe, tmp_path):
    options = (
        f"evaluate.trace={tmp_path}",
        "train.steps=37",
        "train.batch=6",
        "train.validate_every=37",
        "engine.cache_gb=4",
    )
    probe(tmp_path / "run", *options, "evaluate.at=4", status=1)
    probe(tmp_path / "run", *options, ranks=4)
    trace = {
        kind: [line for f in tmp_path.glob(f"{kind}-*") for line in f.read_text().splitlines()]
        for kind in ("samples", "validated", "cache")
    }
    steps, samples = np.array([line.split() for line in trace["samples"]], int).T
    assert (np.bincount(steps)[1:] == 6).all() and (np.bincount(samples) == 6).all()
    assert sorted(trace["validated"]) == ["0", "1", "2"], "each item once, though there are more ranks than items"
    assert read_lines(tmp_path / "run" / "validation.jsonl")[0]["item"] == 1
    assert sorted(map(int, trace["cache"])) == [1 << 30] * 4 + [4 << 30], "the cache limit is per node"


def test_devices_and_ports():
    assert [gpu_index(rank, 1) for rank in range(4)] == [0] * 4 and [gpu_index(r, 4) for r in range(4)] == [0, 1, 2, 3]
    ports = {slurm_port(job, 0, 0) for job in range(5_000_000, 5_010_000)}
    assert len(ports) == 10_000 and min(ports) >= 20000 and max(ports) < 32768


def test_a_failed_rendezvous_names_its_endpoint(turbulence, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        said = cli(
            "train", "refiner/smoke", "--store", turbulence, "--out", tmp_path, "engine.timeout=3", env=env, status=1
        ).stderr
    assert f"could not meet the others at tcp://127.0.0.1:{env['MASTER_PORT']}" in said


def test_the_last_few_and_the_best_are_kept(serial):
    kept = Run(serial("train.checkpoint_every=1", "train.keep=2"))
    best = min(read_lines(kept.validation), key=lambda v: v["error"])["step"]
    assert best < 19 and kept.steps() == [20, 19, best] and read_metadata(kept.weights).step == best


def test_extending_and_changing_a_run(probe, serial, tmp_path):
    shutil.copytree(serial(), tmp_path, dirs_exist_ok=True)
    assert "model.width: 16 -> 8; " in probe(tmp_path, "model.width=8", "seed=0", "--init", serial(), status=2)
    assert "already taken 20 steps" in probe(tmp_path, "train.steps=10", status=2)
    assert "from 20 to 30 steps. The cosine schedule" in probe(tmp_path, "train.steps=30")
    assert [m["step"] for m in metrics(tmp_path)] == list(range(1, 31)) and metrics(tmp_path)[:20] == metrics(serial())
    probe(tmp_path, "model.width=8", "train.steps=3", "--overwrite")
    assert Run(tmp_path).steps() == [3] and len(metrics(tmp_path)) == 3


def test_a_costly_fit_is_saved_after_one_step_and_never_repeated(probe, tmp_path, monkeypatch):
    monkeypatch.setattr("hpc.engine.start.COSTLY_SECONDS", 0)
    out = tmp_path / "run"
    train = ("train", probe.recipe, "--store", probe.store, "--out", out, f"evaluate.trace={tmp_path}")
    with pytest.raises(ValueError, match="planted failure"):
        run(*train, "evaluate.at=3", "evaluate.act=raise")
    assert "Resuming from step 1 " in run(*train).stderr
    assert len((tmp_path / "fitted-0").read_text().split()) == 1


def test_an_earlier_best_is_scored_again_when_validation_changes(probe, serial, tmp_path):
    shutil.copytree(serial(), tmp_path, dirs_exist_ok=True)
    before = Run(tmp_path).manifest(20).state
    run(
        "train",
        probe.recipe,
        "--store",
        probe.store,
        "--out",
        tmp_path,
        *EXACT,
        "train.lr=0.05",
        "train.steps=21",
        "evaluate.validations=1",
    )
    after = Run(tmp_path).manifest(21).state
    best = hpc.load(f"{tmp_path}:best", "cpu", "fp32")
    inputs = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(0))
    assert after.best_score == pytest.approx((best(inputs[:1]).item() - 0.1) ** 2, rel=1e-4)
    assert after.best_score != pytest.approx(before.best_score, rel=1e-2)


def test_the_published_best_outlives_its_checkpoint(probe, serial, tmp_path):
    shutil.copytree(serial(), tmp_path, dirs_exist_ok=True)
    best, published = (
        read_metadata(tmp_path / "weights.safetensors").step,
        (tmp_path / "weights.safetensors").read_bytes(),
    )
    shutil.rmtree(Run(tmp_path).checkpoint(best))
    run("train", probe.recipe, "--store", probe.store, "--out", tmp_path, *EXACT, "train.lr=0.05")
    assert best < 20 and (tmp_path / "weights.safetensors").read_bytes() == published


def test_a_step_that_no_loss_scale_can_save_leaves_the_scale_alone(probe, tmp_path):
    train = ("train", probe.recipe, "--store", probe.store, "engine.precision=fp16", "train.steps=4")
    run(*train, "--out", tmp_path / "sound")
    run(*train, "--out", tmp_path / "faulty", "evaluate.nan_gradient=[4]")
    sound, faulty = (Run(tmp_path / name).manifest(4).state for name in ("sound", "faulty"))
    assert (sound.updates, faulty.updates) == (4, 3) and faulty.loss_scale >= sound.loss_scale > 1000


def test_parts_merge_while_the_run_goes_on_and_the_result_follows_the_run(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    evaluate = ("evaluate", out, "--split", "all", "stride=40", "rounds=1")
    assert not run_json(*evaluate, "--part", "0/2")["complete"]
    shutil.copytree(
        Run(out).checkpoint(20), Run(out).checkpoint(25)
    )  # as if training had saved again, with no new best
    first = run_json(*evaluate, "--part", "1/2")
    shutil.rmtree(Run(out).checkpoint(25))
    second = run_json(*evaluate)
    assert first["complete"] and first["path"] == second["path"] and first["experiment"] != second["experiment"]


def test_a_job_that_was_given_gpus_does_not_fall_back_to_the_cpu():
    if torch.cuda.is_available():
        pytest.skip("this machine has a working GPU")
    with pytest.raises(datastore.InputError, match=r"given GPUs, but torch cannot use them: .*(CUDA|driver)"):
        choose_device("auto", Placement(gpus_allocated=True))
    assert (
        choose_device("cpu", Placement(gpus_allocated=True))
        == choose_device("auto", Placement())
        == torch.device("cpu")
    )


def test_a_model_whose_weights_cannot_fit_is_refused_as_it_is_built(probe, tmp_path):
    for width in (200_000, 2_000_000_000):
        message = refusal(
            "train", probe.recipe, "--store", probe.store, "--out", tmp_path / "run", f"model.width={width}"
        )
        assert "weights do not fit" in message and not (tmp_path / "run").exists()


def test_batch_norm_is_never_split(probe, tmp_path):
    assert "batch norm" in probe(tmp_path / "run", "model.norm=true", "train.micro_batch=4", status=2)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def trained(turbulence, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    options = ["refine.levels=0", "engine.wandb=test", "--profile"]
    cli(
        "train",
        "refiner/smoke",
        "--store",
        turbulence,
        "--out",
        out,
        *options,
        env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"},
    )
    return out


def test_what_a_run_records(trained):
    last = metrics(trained)[-1]
    assert min(last[key] for key in ("samples_per_s", "flops_per_s", "peak_memory_gb")) > 0 <= last["data_wait"] < 1
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert board.Scalars("train/loss")[-1].value == pytest.approx(last["loss"])
    assert "20/20  loss" in (trained / "train.log").read_text() and list(trained.glob("wandb/offline-run-*/*.wandb"))
    assert any(
        "convolution" in event.get("name", "")
        for event in json.loads((trained / "trace-rank-0.json").read_text())["traceEvents"]
    )
    assert cli_json("recipes", trained / "config.yaml") == Run(trained).record.recipe


def test_init_carries_weights_ema_and_normalisation(trained, turbulence, tmp_path):
    other = shutil.copytree(turbulence, tmp_path / "other")
    cli("data", "split", other, "--fractions", "0.3,0.3,0.4")
    command = ("train", "refiner/smoke", "--store", other, "--init", trained)
    said = cli(*command, "--out", tmp_path / "a", "train.steps=1", "train.lr=1e-12", "train.ema_warmup=false").stderr
    assert f"Loaded all {len(tensors(trained))} tensors" in said
    for part in ("model", "ema"):
        torch.testing.assert_close(tensors(tmp_path / "a", part), tensors(trained, part), atol=1e-4, rtol=0)
    assert not np.allclose(datastore.open(other).statistics()[1], tensors(trained)["std"].flatten(), atol=1e-4)
    assert "scale is missing" in refused(*command, "--out", tmp_path / "b", "model.residual=true")
    assert "store.splits" in refused("train", trained / "config.yaml", "--store", other, "--out", trained)
    assert cli_json("evaluate", tmp_path / "a", "--split", "val")["in_sample"], (
        "the first stage trained on these frames"
    )


def test_weights_check_themselves_and_their_store(trained, simulate, tmp_path):
    other = simulate("fit", n=16, frames=12, spinup=0, dt=0.02).path
    message = refused("evaluate", trained, "--store", other, "--split", "all")
    assert "spacing" in message and "time step 0.02, not 0.04" in message
    assert cli_json("evaluate", f"{trained}:last", "--store", other, "--split", "all", "--allow-mismatch")["step"] == 20
    assert "no checkpoint at step 1;" in refused("evaluate", f"{trained}:step-1")
    copy = shutil.copy(trained / "weights.safetensors", tmp_path)
    assert hpc.load(copy).history == 5
    flip_bit(tmp_path / "weights.safetensors", -3)
    with pytest.raises(datastore.InputError, match="damaged"):
        hpc.load(copy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.stepz=3"], "unknown key train.stepz (did you mean train.steps?)"),
        (["train.lr=fast"], "train.lr='fast'"),
        (["engine.zero=3"], "ZeRO-3"),
        (["--nproc", 5], "Set train.batch=5 or more"),
        (["model.history=70"], "too few frames"),
        (["engine.memory_gb=0.1", "--nproc", 2], "each rank has 0.1"),
        (["train.needs_init=true"], "--init"),
    ],
)
def test_bad_requests_get_one_message_and_leave_nothing(turbulence, tmp_path, arguments, message):
    assert message in refused("train", "refiner/smoke", "--store", turbulence, "--out", tmp_path / "run", *arguments)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_not_a_run_is_never_overwritten(turbulence, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "is not a run" in refused("train", "refiner/smoke", "--store", turbulence, "--out", tmp_path, "--overwrite")


def test_dry_run_plans_memory_and_writes_nothing(simulate, tmp_path):
    store = simulate("tgv", n=64, frames=16, dt=0.01).path
    command = ("train", "refiner/paper-fit", "--store", store, "--out", tmp_path / "run", "--dry-run", "train.batch=4")
    roomy, tight = (
        cli_json(*command, "engine.precision=fp32", "engine.device=cpu", f"engine.memory_gb={gb}") for gb in (13, 6)
    )
    assert roomy["parameters"] == 50_367_508 and not (tmp_path / "run").exists()
    assert (roomy["recompute"], roomy["accumulation"], tight["recompute"], tight["accumulation"]) == (
        "none",
        2,
        "norms",
        4,
    )
