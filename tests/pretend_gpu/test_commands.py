"""Each method's commands take their CUDA branches, and give what they give on the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import datastore
import hpc
from hpc.engine.noise import normal
from hpc.engine.trainer import Trainer
from tests.commands import refusal, run, run_json
from tests.support import SMALL_FNO, assert_agree, metrics

EXACT = ["engine.precision=fp32", "train.optimizer=sgd", "train.clip=0", "train.lr=0.002", "train.schedule=constant"]
TINY_REFINER = ["model.width=4", "model.multipliers=[1,1]", "model.blocks=1", "model.history=2", "model.horizon=2"]
FEW_SAMPLES = ["evaluate.steps=2", "evaluate.draws=1", "evaluate.samples=4", "train.batch=4"]
SMALL_WINDOWS = ["data.stride=4", "train.batch=2"]
#: For each: the store's fixture, the recipe and its overrides.
CASES = {
    "paper": ("turbulence", "refiner/smoke", *TINY_REFINER, "train.batch=2"),
    "default": ("turbulence", "refiner/default", *TINY_REFINER),
    "images": ("pictures", "vtvfm/smoke", "model.conditional=true", *FEW_SAMPLES),
    "points": ("points", "vtvfm/smoke", *FEW_SAMPLES),
    "compact": ("wake", "streaming/smoke", *SMALL_WINDOWS),
    "fno": ("wake", "streaming/pretrain", *SMALL_FNO, "model.layers=1", *SMALL_WINDOWS),
}


@pytest.fixture(scope="session")
def points(simulate):
    return simulate("points", frames=400).path


def training(request, case):
    store, recipe, *overrides = CASES[case]
    return ("train", recipe, "--store", request.getfixturevalue(store), *overrides, "train.validate_every=2")


def on_the_cpu(*arguments):
    with _disable_current_modes():  # which would only slow it
        return run_json(*arguments, "engine.device=cpu")


def scores(result):
    untimed = [{k: v for k, v in row["values"].items() if k not in ("time", "final")} for row in result["rows"]]
    return [pytest.approx(row, rel=2e-3, abs=1e-4) for row in untimed]


@pytest.mark.parametrize("case", CASES)
def test_training_resuming_and_scoring_agree_with_the_cpu(request, tmp_path, case):
    train, gpu, cpu = (*training(request, case), *EXACT), tmp_path / "gpu", tmp_path / "cpu"
    assert "float32 on cuda" in run(*train, "--out", gpu, "train.steps=2").stderr
    assert "Resuming from step 2" in run(*train, "--out", gpu, "train.steps=3").stderr
    on_the_cpu(*train, "--out", cpu, "train.steps=3")
    assert_agree(gpu, cpu, 1e-4)
    # A captured graph is not replayed here, so the adapter is one that runs the network itself.
    settings = ["adapter=last_layer"] if CASES[case][0] == "wake" else []
    here, there = run_json("evaluate", gpu, *settings), on_the_cpu("evaluate", gpu, "--out", cpu, *settings)
    assert [row.expected for row in scores(here)] == scores(there)


@pytest.mark.parametrize("case", CASES)
def test_mixed_precision_trains_and_infers_and_a_step_waits_once(request, tmp_path, monkeypatch, card, case):
    step, waits = Trainer.train_step, []

    def counted(trainer):
        card.syncs.clear()
        result = step(trainer)
        waits.append(dict(card.syncs))
        return result

    monkeypatch.setattr(Trainer, "train_step", counted)
    out = tmp_path / "run"
    assert "bfloat16 on cuda" in run(*training(request, case), "--out", out, "train.steps=2").stderr
    assert np.isfinite([line["loss"] for line in metrics(out)]).all()
    if case != "default":  # whose solver chooses its time step on the host
        assert sum(waits[-1].values()) == 1, waits[-1]
    method = CASES[case][1].split("/")[0]
    if method == "refiner":
        run("forecast", out, "--steps", 3, "--out", tmp_path / "made")
    elif method == "vtvfm":
        run("sample", out, "-n", 3, "--out", tmp_path / "made")
    else:
        for adapter in ("calibrated", "e033"):
            assert run_json("replay", out, f"adapter={adapter}")["rows"][0]["values"]["rel_l2"] > 0
        return
    assert np.isfinite(datastore.open(tmp_path / "made").read()).all()


@pytest.fixture(scope="module")
def streaming(wake, tmp_path_factory):
    out = tmp_path_factory.mktemp("streaming")
    run("train", "streaming/smoke", "--store", wake, "--out", out, *SMALL_WINDOWS, "train.steps=1")
    return out


def test_a_replay_is_timed_on_each_kind_of_device(streaming):
    cpu, gpu, auto = (run_json("replay", streaming, f"engine.device={name}") for name in ("cpu", "cuda", "auto"))
    assert cpu["path"] != gpu["path"] == auto["path"]
    assert cpu["rows"][0]["values"]["time"] != gpu["rows"][0]["values"]["time"]


def test_load_takes_devices_as_torch_does(streaming):
    for device in (None, "cuda", "cuda:0", 0, torch.device("cuda", 0)):
        assert hpc.load(streaming, device).device == torch.device("cuda", 0)
    with pytest.raises(datastore.InputError, match="cuda:1 was asked for, but torch sees 1 GPU"):
        hpc.load(streaming, "cuda:1")


def test_float32_training_runs_no_convolution_in_tf32(request, tmp_path, card):
    run(*training(request, "paper"), *EXACT, "--out", tmp_path, "train.steps=2")
    assert card.convolutions == {("convolution", "ieee"), ("convolution_backward", "ieee")}
    assert torch.backends.cudnn.conv.fp32_precision == "tf32", "the process's own setting is left as it was"


def test_a_pass_or_a_validation_that_cannot_fit_is_refused_before_the_first_step(turbulence, tmp_path):
    train = ("train", "refiner/smoke", "--store", turbulence, "--out", tmp_path / "run", *TINY_REFINER)
    needed = run_json(*train, "--dry-run", "train.batch=1")["memory"] / 2**30
    assert "needs more than there is" in refusal(*train, f"engine.memory_gb={0.7 * needed}", "engine.recompute=none")
    assert not (tmp_path / "run").exists()


def test_noise_is_made_on_the_device_and_is_the_cpus(card):
    here, there = (normal(1, "noise", (2, 3), (5, 40_000), torch.device(name)) for name in ("cuda", "cpu"))
    assert here.is_cuda and not card.syncs
    assert torch.equal(here.cpu(), there)


def test_simulations_agree_with_the_cpu(tmp_path):
    for flow, *settings in (("fit", "n=8", "spinup=0.1"), ("ks2d", "n=8", "spinup=1", "interval=1", "per_run=2")):
        for device in ("cuda", "cpu"):
            run("data", "simulate", flow, tmp_path / f"{flow}-{device}", *settings, "frames=2", f"device={device}")
        here, there = (datastore.open(tmp_path / f"{flow}-{device}").read() for device in ("cuda", "cpu"))
        np.testing.assert_allclose(here, there, atol=1e-5)
