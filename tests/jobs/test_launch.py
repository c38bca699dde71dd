"""Limits, launchers and the reading of errors, as far as they need no Slurm."""

import os
import signal

import psutil
import pytest
import torch

from datastore import InputError
from hpc.engine.run import Run
from jobs.cluster import slurm_client
from jobs.cluster.profile import Profile
from jobs.cluster.site import Site
from jobs.launch import environment, limits
from jobs.launch.outcome import first_failure, from_error
from tests import commands
from tests.support import BIN, EDDYLINE, finish, metrics, start, until

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step/task", {"job/memory.max": 4 * GIB, "job/step/memory.max": 6 * GIB}, 4 * GIB),
        ("0::/job/step", {"job/memory.max": "max", "job/step/memory.max": "max"}, None),
        ("0::/", {"memory.max": GIB}, GIB),
        ("5:cpu,cpuacct:/a\n4:memory:/slurm/job_7\n0::/", {"memory/slurm/job_7/memory.limit_in_bytes": GIB}, GIB),
        ("4:memory:/docker/outside", {"memory/memory.limit_in_bytes": 2 * GIB}, 2 * GIB),
    ],
    ids=["v2", "v2 unlimited", "v2 container", "v1", "v1 container"],
)
def test_the_tightest_control_group_limits_memory(tmp_path, membership, files, expected):
    for name, value in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert limits.cgroup_memory(tmp_path / "self", tmp_path) == expected


def test_the_lower_of_slurms_and_the_control_groups_limit_reaches_the_placement(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "1024")
    monkeypatch.setenv("SLURM_JOB_GPUS", "0,3")
    for group, expected in ((GIB, GIB), (8 * GIB, 2 * GIB), (None, 2 * GIB)):
        monkeypatch.setattr(limits, "cgroup_memory", lambda group=group: group)
        assert environment.placement().memory == expected and environment.placement().gpus_allocated


NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1970, {}, NCCL version 2.27\n{}\nLast error:\n{}"


def test_errors_that_mention_nccl_keep_their_cause():
    peer = NCCL.format("remote process exited or there was a network error", "ncclRemoteError", "socketProgress")
    memory = NCCL.format("unhandled cuda error", "ncclUnhandledCudaError", "Cuda failure 2 'out of memory'")
    usage = NCCL.format("invalid usage", "ncclInvalidUsage", "Duplicate GPU detected")
    lost, full, wrong = (from_error(torch.distributed.DistBackendError(text)) for text in (peer, memory, usage))
    assert lost.secondary and lost.error.startswith("lost contact") and "socketProgress" in lost.error
    assert full.error.startswith("out of memory") and first_failure([lost, full]) is full
    assert "Duplicate GPU detected" in wrong.error and "lost contact" not in wrong.error and not wrong.secondary


def test_running_out_of_memory_is_said_without_a_traceback():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    outcome = from_error(caught.value)
    assert outcome.error.startswith("out of memory") and not outcome.traceback


def test_ranks_save_and_stop_when_a_signal_kills_torchrun(turbulence, tmp_path):
    through_a_script = ["sh", "-c", '"$@"; exit $?', "sh", *EDDYLINE]
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--no-python", *through_a_script]
    process = start(
        "train", "refiner/smoke", "--store", turbulence, "--out", tmp_path, "train.steps=99999", program=torchrun
    )
    until(lambda: len(metrics(tmp_path)) > 2)
    ranks = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(signal.SIGUSR1)
        said = finish(process, None, timeout=60).stderr  # returns once every rank has closed the pipe
    finally:
        for rank in filter(psutil.Process.is_running, ranks):
            rank.kill()
    assert "stopped by the end of its launcher" in said and Run(tmp_path).steps()[0] == len(metrics(tmp_path))


PARTITIONS = """\
PartitionName=gpu Default=YES MaxNodes=4 MaxTime=1-00:00:00 JobDefaults=(null)
PartitionName=tuned Default=NO MaxNodes=UNLIMITED MaxTime=00:30:00 JobDefaults=DefCpuPerGPU=10,DefMemPerGPU=9000
PartitionName=capped Default=NO MaxNodes=1 MaxTime=UNLIMITED MaxCPUsPerNode=6 MaxMemPerCPU=1000
PartitionName=old Default=NO MaxNodes=UNLIMITED MaxTime=UNLIMITED JobDefaults=(null)"""
NODES = """\
NodeName=a CPUEfctv=62 CPUTot=64 AvailableFeatures=ib,big Gres=gpu:a100:4(S:0-1),nvme:1 RealMemory=512000 \
MemSpecLimit=12000 Partitions=gpu,tuned,capped
NodeName=v CPUTot=40 AvailableFeatures=ib Gres=gpu:v100:8 RealMemory=160000 Partitions=gpu
NodeName=o CPUTot=2 Gres=(null) RealMemory=1 Partitions=old"""


@pytest.mark.parametrize(
    ("asked", "cores", "memory", "time"),
    [
        ({"gpus_per_node": 2}, 5, "40000M", "240"),
        ({"gpus_per_node": "a100:2"}, 15, "250000M", "240"),
        ({"gpus_per_node": 2, "constraint": "ib&big", "tasks_per_node": 1}, 31, "250000M", "240"),
        ({"gpus_per_node": 1, "sbatch": {"mem_per_gpu": "9G"}, "cpus_per_task": 3}, 3, None, "240"),
        ({"gpus_per_node": 1, "partition": "tuned"}, None, None, "30"),
        ({"partition": "old"}, 2, None, "240"),
        ({"gpus_per_node": 2, "partition": "capped"}, 3, "6000M", "240"),
        ({"memory": "site", "time": "1-0"}, 4, "site", "1-0"),
    ],
)
def test_defaults_follow_the_nodes_that_a_job_may_land_on(asked, cores, memory, time):
    fitted = Site.ask({"partitions": PARTITIONS, "nodes": NODES}.get).fit(Profile(**asked))
    assert (fitted.cpus_per_task, fitted.memory, fitted.time) == (cores, memory, time)


@pytest.mark.parametrize("asked", [{"nodes": 5}, {"time": "1-0:01"}])
def test_what_would_stay_queued_for_ever_is_refused(asked):
    with pytest.raises(InputError, match="never start"):
        Site.ask({"partitions": PARTITIONS, "nodes": NODES}.get).fit(Profile(**asked))


def test_submitting_from_inside_a_job_drops_that_job_and_keeps_the_site(monkeypatch):
    job = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "1", "SLURM_CPU_BIND": "x", "RANK": "1", "SBATCH_QOS": "gpu"}
    site = {"SLURM_CONF": "/site/slurm.conf", "SBATCH_RESERVATION": "course", "SLURM_CLUSTERS": "far"}
    for name, value in (job | site).items():
        monkeypatch.setenv(name, value)
    kept = slurm_client.environment(Profile(clusters="far"))
    assert site.items() <= kept.items() and not job.keys() & kept.keys()


def test_the_doctor_describes_this_node_and_asks_slurm_nothing(tmp_path, monkeypatch):
    for name in ("sbatch", "scontrol", "sinfo", "squeue", "srun"):
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    before = sorted(tmp_path.iterdir())
    found = commands.run_json("doctor", tmp_path)
    (node,) = found["nodes"]
    assert node["torch"].startswith(torch.__version__) and node["slurm"].endswith(f"{tmp_path}/sbatch")
    assert "lease" in node["locking"] and "MPI" in node["mpi"] and found["problems"] == []
    assert sorted(tmp_path.iterdir()) == before
