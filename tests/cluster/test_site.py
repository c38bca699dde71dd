"""What real sites have: GPU and CPU partitions, limits, settings in the environment, and a controller that stalls."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests import commands
from tests.cluster.clients import ids, profile, slurm, states, submit
from tests.support import EDDYLINE, EXACT, cli, cli_json, metrics

pytestmark = pytest.mark.cluster


@pytest.fixture
def train(turbulence, tmp_path):
    return ["train", "refiner/smoke", "--store", turbulence, "--out", tmp_path / "run", "train.steps=2"]


def queued(folder, *arguments, **site):
    """What Slurm says of each task, after queueing them on hold."""
    held = profile(folder.parent, **site | {"sbatch": site.get("sbatch", {}) | {"hold": True}})
    commands.run("submit", "--cluster", held, "--dir", folder, *arguments)
    listings = {name: slurm("scontrol", "--oneliner", "show", "job", job) for name, job in ids(folder).items()}
    return {name: dict(re.findall(r"([\w/]+)=(\S*)", listing)) for name, listing in listings.items()}


@pytest.mark.parametrize(("gpus", "cores", "memory"), [(1, "6", "12000M"), ("a100:2", "6", "24000M")])
def test_each_gpu_brings_its_share_of_the_nodes_cores_and_memory(train, tmp_path, gpus, cores, memory):
    job = queued(tmp_path / "job", "--", *train, gpus_per_node=gpus)["train"]
    assert (job["CPUs/Task"], job["MinMemoryNode"], job["TresPerNode"]) == (cores, memory, f"gres:gpu:{gpus}")
    assert job["NumTasks"] == str(gpus)[-1]


def test_a_type_of_gpu_that_the_site_lacks_is_refused(train):
    assert "Slurm refuses" in commands.refusal(
        "submit", "--cluster", "slurm", "--gpus-per-node", "v100:1", "--", *train
    )


def test_cpu_stages_ask_for_their_own_resources(train, tmp_path):
    stages = {"train": {"command": list(map(str, train))}, "page": {"command": f"report {tmp_path}/run"}}
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    for_gpus = {"gpus_per_node": 2, "constraint": "nvlink", "qos": "gpu", "memory": "20G", "cpus_per_task": 5}
    sbatch = {"exclusive": True, "comment": "shared"}
    jobs = queued(tmp_path / "job", tmp_path / "pipeline.yaml", cpu_partition="cpu", sbatch=sbatch, **for_gpus)
    keys = ("Partition", "Features", "MinMemoryNode", "CPUs/Task", "OverSubscribe", "TimeLimit", "Comment")
    assert [jobs["train"][key] for key in keys] == ["main", "nvlink", "20G", "5", "NO", "04:00:00", "shared"]
    assert [jobs["page"][key] for key in keys] == ["cpu", "(null)", "8000M", "4", "OK", "01:00:00", "shared"]
    # Without accounting Slurm keeps no QOS, so the scripts must tell.
    scripts = [
        (tmp_path / "job" / "logs" / f"{job}_submission.sh").read_text() for job in ids(tmp_path / "job").values()
    ]
    assert ["--qos=gpu" in script for script in scripts] == [True, False]


def test_a_time_above_the_partitions_limit_is_refused(turbulence, tmp_path):
    arguments = ("--dir", tmp_path / "job", "--partition", "cpu", "--time", "2:00:00", "--", "data", "info", turbulence)
    assert "limit of 60 minutes" in commands.refusal("submit", "--cluster", "slurm", *arguments)
    assert not (tmp_path / "job").exists()


def test_the_sites_settings_survive_and_options_outrank_them(turbulence, tmp_path):
    conf = shutil.copy("/etc/slurm/slurm.conf", tmp_path / "elsewhere.conf")
    only_there = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /etc/slurm; exec "$@"', "sh", *EDDYLINE]
    env = {"SLURM_CONF": str(conf), "SBATCH_ACCOUNT": "fluids", "SBATCH_PARTITION": "urgent", "SBATCH_EXPORT": "NONE"}
    env |= {"SQUEUE_PARTITION": "main", "SBATCH_TIMELIMIT": "2"}
    arguments = ("--partition", "cpu", "--time", 30, "--wait", "--", "data", "info", turbulence)
    submit(tmp_path / "job", *arguments, program=only_there, env=env)
    job = slurm("scontrol", "show", "job", ids(tmp_path / "job")["info"])
    assert all(part in job for part in ("Account=fluids", "Partition=cpu", "TimeLimit=00:30:00"))
    # Other clusters need an accounting database, and only a Slurm that was given the name would say so.
    said = submit(tmp_path / "other", *arguments, env={"SLURM_CLUSTERS": "far"}, status=1).stderr
    assert "far" in said or "database" in said


def test_waiting_rides_out_a_silent_controller_and_asks_gently(turbulence, tmp_path):
    calls, squeue = tmp_path / "calls", tmp_path / "bin" / "squeue"
    squeue.parent.mkdir()
    squeue.write_text(
        f"#!/bin/sh\ndate +%s.%N >> {calls}\n"
        f'[ "$(wc -l < {calls})" -gt 1 ] && exec {shutil.which("squeue")} "$@"\n'
        "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1\n"
    )
    squeue.chmod(0o755)
    site = profile(tmp_path, setup=[f'until [ "$(wc -l < {calls})" -gt 1 ]; do sleep 0.2; done'])
    env = {"PATH": f"{squeue.parent}:{os.environ['PATH']}"}
    said = submit(tmp_path / "job", "--wait", "--", "data", "info", turbulence, cluster=site, env=env).stderr
    assert "Socket timed out" in said and "info: state done" in said
    assert min(after - before for before, after in itertools.pairwise(map(float, calls.read_text().split()))) > 4


def test_the_prompt_of_an_interactive_shell_is_one_process(train, tmp_path):
    line = shlex.join(map(str, [*EDDYLINE, *train, "engine.timeout=20"]))
    at_a_terminal = ["script", "--quiet", "--return", "--command", "srun -n2 --pty bash --norc", os.devnull]
    with subprocess.Popen(at_a_terminal, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as shell:
        print(f"echo $SLURM_STEP_NUM_TASKS > {tmp_path}/tasks; {line}; exit $?", file=shell.stdin, flush=True)
        assert shell.wait(120) == 0
    assert (tmp_path / "tasks").read_text() == "2\n" and "1 rank(s)" in (tmp_path / "run" / "train.log").read_text()


def test_gpus_that_torch_cannot_use_are_refused_rather_than_left_idle(train, tmp_path):
    said = submit(tmp_path / "job", "--gpus-per-node", 1, "--wait", "--", *train, status=2).stderr
    assert "GPU" in said and "engine.device=cpu" in said and not metrics(tmp_path / "run")


def test_memory_per_gpu_limits_the_plan(tmp_path):
    code = "from jobs.launch.environment import placement; print(placement().node_memory() >> 20)"
    options = ("--wait", "--gpus-per-node=2", "--mem-per-gpu=700M", "--output", tmp_path / "log")
    slurm("sbatch", *options, "--wrap", shlex.join(["srun", sys.executable, "-c", code]))
    assert (tmp_path / "log").read_text() == "1400\n"


def test_ranks_meet_where_each_nodes_own_name_is_the_loopback(train, tmp_path):
    """As Debian's installer writes /etc/hosts."""
    hosts = f"{tmp_path}/hosts-$(hostname)"
    own_name = f'sed "s/.* $(hostname)$/127.0.1.1 $(hostname)/" /etc/hosts > {hosts}; mount --bind {hosts} /etc/hosts'
    srun = ["srun", "-N2", "-n2", "-K", "unshare", "--mount", "sh", "-ec", f'{own_name}; exec "$@"', "sh", *EDDYLINE]
    assert "2 rank(s)" in cli(*train, *EXACT, "engine.timeout=60", program=srun).stderr
    assert "127.0.1.1 n1" in (tmp_path / "hosts-n1").read_text() and len(metrics(tmp_path / "run")) == 2


def test_the_doctor_sees_both_nodes_their_network_and_their_dead_gpus(tmp_path):
    job = tmp_path / "job"
    submit(job, "--nodes", 2, "--gpus-per-node", 1, "--wait", "--", "doctor", tmp_path, status=1)
    assert "n1: Slurm has allocated 1 GPU(s), but torch cannot use them" in states(job)["doctor"]["why"]
    page = "\n".join(cli_json("logs", job, "--lines", 100)["lines"])
    assert "PROBLEM n2:" in page and "All 2 ranks met" in page and "6 core(s) and 1 GPU(s)" in page
    assert re.search(r"memory limit +Slurm", page) and float(re.search(r"([\d.]+) GB/s", page)[1]) > 0
