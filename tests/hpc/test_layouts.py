"""Every layout of ranks, back end and accumulation trains the same model."""

import shutil
import sys

import pytest
import torch

from tests.support import BIN, EDDYLINE, EXACT, assert_agree, assert_identical, cli, finish, metrics, start, tensors

ZERO = {stage: ("engine.backend=deepspeed", f"engine.zero={stage}") for stage in (1, 2)}
ADAM = ("train.optimizer=adamw", "train.lr=0.01", "train.weight_decay=0.1", "train.clip=1")
CLIP = ("train.clip=0.3",)


@pytest.mark.parametrize(("ranks", "backend"), [(2, ()), (3, ()), (4, ()), (2, ZERO[1]), (3, ZERO[2])])
@pytest.mark.parametrize(("clip", "micro"), [((), ()), (CLIP, ("train.micro_batch=1",))])
def test_layouts_agree(probe, serial, tmp_path, ranks, backend, clip, micro):
    probe(tmp_path, *backend, *clip, *micro, ranks=ranks)
    assert_agree(tmp_path, serial(*clip))
    assert max(step["grad_norm"] for step in metrics(tmp_path)) > 1, "neither our clipping nor DeepSpeed's would show"


def test_deepspeed_starts_where_open_mpis_local_rank_is_not_the_devices_index(probe, serial, tmp_path):
    """As when each task sees one GPU, which is then number 0. On a CPU the index is 0 too."""
    ranks = probe.start(tmp_path, *ZERO[1], ranks=2, variables=lambda rank: {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank)})
    for rank in ranks:
        finish(rank)
    assert_agree(tmp_path, serial())


def test_a_weight_that_gets_no_gradient_is_found_by_the_trial_pass(probe, serial, tmp_path):
    probe(tmp_path, "model.unused=true", ranks=2)
    assert_agree(tmp_path, serial("model.unused=true"))
    # Forward, 5·16 + 16·16 + 16 products; backward, twice that, less the gradient of the input.
    line = metrics(tmp_path)[-1]
    assert line["flops_per_s"] / line["samples_per_s"] == pytest.approx(2 * (3 * 352 - 80), rel=1e-3)


def test_accumulation_agrees_and_a_planted_gradient_does_not(serial):
    assert_agree(serial("train.micro_batch=2"), serial())
    for wrong, right in ((serial("evaluate.gain=4", *CLIP), serial(*CLIP)), (serial(*CLIP), serial())):
        with pytest.raises(AssertionError):
            assert_agree(wrong, right)


def test_a_run_moves_between_back_ends_and_rank_counts(probe, serial, tmp_path):
    probe(tmp_path, *ADAM, "evaluate.at=6", ranks=2, status=1)
    before = tensors(tmp_path, "optimizer")
    # A skipped step changes nothing, so what this saves is exactly what ZeRO was given.
    copy = tmp_path.with_name(tmp_path.name + "-copy")
    shutil.copytree(tmp_path, copy)
    probe(copy, *ADAM, *ZERO[2], "evaluate.nan_gradient=[7,8]", "evaluate.at=7", ranks=4, status=1)
    probe(copy, *ADAM, "evaluate.nan_gradient=[7,8]", "evaluate.at=8", status=1)
    for step in (7, 8):
        after = tensors(copy, "optimizer", step)
        assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert all(moment.any() for moment in before.values())
    probe(tmp_path, *ADAM, *ZERO[2], "evaluate.at=13", ranks=4, status=1)
    assert "Resuming from step 13" in probe(tmp_path, *ADAM)
    assert_agree(tmp_path, serial(*ADAM), 1e-4)


@pytest.mark.parametrize(("ranks", "backend"), [(1, ()), (3, ()), (2, ZERO[2])])
def test_resuming_mid_epoch_is_bit_identical(probe, tmp_path, ranks, backend):
    options = (*ADAM, *backend, "model.dropout=0.2", "model.width=600")  # wide enough for several of DDP's buckets
    probe(tmp_path / "whole", *options, ranks=ranks)
    assert "stopped by SIGUSR2 at step 8" in probe(
        tmp_path / "cut", *options, "evaluate.at=8", "evaluate.act=SIGUSR2", ranks=ranks, status=1
    )
    probe(tmp_path / "cut", *options, ranks=ranks)
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(("precision", "backend"), [("bf16", ZERO[1]), ("fp16", ZERO[2]), ("fp16", ())])
def test_mixed_precision_follows_fp32(probe, serial, tmp_path, precision, backend):
    probe(tmp_path, f"engine.precision={precision}", *backend, *CLIP, ranks=2)
    assert_agree(tmp_path, serial(*CLIP), 0.05)
    assert metrics(tmp_path)[0]["loss"] != metrics(serial(*CLIP))[0]["loss"]


@pytest.fixture(scope="module")
def refiner(turbulence, tmp_path_factory):
    """The arguments of a real method's run, and that run on one process."""
    arguments = [
        "train",
        "refiner/smoke",
        "--store",
        turbulence,
        *EXACT,
        "train.batch=3",
        "model.residual=true",
        "data.augment=true",
    ]
    out = tmp_path_factory.mktemp("refiner")
    cli(*arguments, "--out", out)
    return arguments, out


LAUNCHERS = {
    "nproc": (EDDYLINE, ["--nproc", 2]),
    "torchrun": ([BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--no-python", *EDDYLINE], []),
    "mpiexec": ([BIN / "mpiexec", "-n", 2, *EDDYLINE], []),
    "deepspeed": (
        [
            sys.executable,
            "-m",
            "deepspeed.launcher.runner",
            "--num_accelerators",
            2,
            "--master_port",
            29611,
            "--module",
            "jobs",
        ],
        ZERO[2],
    ),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_refiner_agrees_under_each_launcher(refiner, tmp_path, launcher):
    (arguments, reference), (program, extra) = refiner, LAUNCHERS[launcher]
    if launcher != "deepspeed":  # which has only `-m jobs`
        (tmp_path / "jobs.py").write_text("raise SystemExit('the user\\'s own jobs.py')")
    assert "2 rank(s)" in cli(*arguments, *extra, "--out", "run", program=program, cwd=tmp_path).stderr
    assert_agree(tmp_path / "run", reference)


def test_torchrun_over_two_nodes(refiner, tmp_path):
    arguments, reference = refiner
    torchrun = [BIN / "torchrun", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29612]
    nodes = [
        start(*arguments, "--out", tmp_path, program=[*torchrun, "--node-rank", node, "-m", "jobs"]) for node in (0, 1)
    ]
    assert "2 rank(s)" in [finish(node) for node in nodes][0].stderr  # noqa: RUF015
    assert_agree(tmp_path, reference)
