"""What a submission asks for, as far as that can be seen without a scheduler."""

import pytest

import eddyline
from jobs.cli.pipeline import read_command
from jobs.cluster.profile import Profile
from jobs.cluster.site import Node, Partition, Site
from jobs.specs.inference import Unfinished

SITE = Site(
    [Partition.parse("PartitionName=main Default=YES MaxTime=UNLIMITED")],
    [Node.parse("NodeName=n1 CPUTot=64 RealMemory=256000 Partitions=main Gres=gpu:a100:2(S:0),gpu:a100:2(S:1)")],
)


def test_a_stage_without_gpus_is_one_task_with_none_of_their_options():
    srun = ["--gpu-bind", "closest", "--cpu-bind", "cores", "--gpus-per-task=1", "-l"]
    profile = Profile(gpus_per_node=4, qos="long", sbatch={"time": "7-0", "comment": "kept"}, srun=srun).without_gpus()
    assert (profile.ranks, profile.srun, profile.sbatch) == (1, ["--cpu-bind", "cores", "-l"], {"comment": "kept"})
    assert Profile(gpus_per_node=4, tasks_per_node=2).without_gpus().ranks == 2


@pytest.mark.parametrize(
    ("asked", "cores", "memory"),
    [
        ({"sbatch": {"exclusive": True}}, 64, "256000M"),
        ({"sbatch": {"exclusive": True}, "gpus_per_node": 2}, 32, "256000M"),
        ({"sbatch": {"exclusive": "user"}}, 4, "16000M"),
        ({"gpus_per_node": "a100:2"}, 16, "128000M"),
    ],
)
def test_a_job_gets_the_share_of_the_node_that_it_occupies(asked, cores, memory):
    fitted = SITE.fit(Profile(**asked))
    assert (fitted.cpus_per_task, fitted.memory) == (cores, memory)


def test_a_sweep_sets_the_adapter_of_an_export():
    stage = read_command(["export", "run", "--submission", "{adapter}"], ["adapter=e033,calibrated"], None)
    assert [point.job.overrides for point in stage.points] == [{"adapter": "e033"}, {"adapter": "calibrated"}]


def test_a_class_of_the_running_script_is_not_submitted(turbulence, tmp_path, monkeypatch):
    from hpc.nets.unet import UNet

    monkeypatch.setattr("__main__.Net", UNet, raising=False)
    overrides = {"model.network": "__main__:Net"}
    job = eddyline.TrainJob(recipe="refiner/smoke", store=turbulence, out=tmp_path / "run", overrides=overrides)
    monkeypatch.setattr("jobs.cluster.control.retry", lambda folder: [])
    with pytest.raises(eddyline.InputError, match="Move it into a module"):
        eddyline.submit(job, cluster="local", folder=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_a_rank_that_waits_for_the_others_scores_heeds_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(eddyline.EvaluateJob, "run", lambda job: Unfinished(path=tmp_path, missing=1))
    with pytest.raises(eddyline.Stopped, match="the deadline"):
        eddyline.evaluate(tmp_path, time_limit="0:01")
