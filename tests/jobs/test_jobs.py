"""Jobs as values: saved, loaded, written as command lines; and the job folders of format 1."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eddyline
from jobs.cli.parsing import parse
from jobs.specs import JOBS
from tests.commands import refusal, run, run_json

COMMANDS = [
    "train r.yaml a.b=1 --store s --out o --init p:best --nproc 2 --time-limit 1:00 --overwrite --profile --dry-run",
    "evaluate r:last stride=2 --rounds 3 --store s --split val --out o --part 1/2 --allow-mismatch",
    "replay r --trajectories re=1,2 --trajectories index=3",
    "sample r -n 5 --out a.png --overwrite",
    "forecast r --steps 3 --start 0 --out f",
    "score a.npz b.npz w=0.1",
    "import c.pt --out r --stats s.pt",
    "export r adapter=none --submission d",
    "report a b --out c.html",
    "collect d",
    "doctor",
    "data convert a b s --var u=a,b --var p --dims t,y,x --stride 1,2 --dt 0.1 --split-gaps --compress --shard-mb 1",
    "data simulate fit s n=16 re=[1,2]",
    "data info s",
    "data verify s",
    "data split s --val re=1 --test aoa=2 --test aoa=3",
    "data export s d --format vtk",
    "data plot s --frame 0",
    "data fetch fid d",
]


def test_every_job_survives_its_file_and_its_command_line(tmp_path):
    jobs = [parse(line.split()) for line in COMMANDS]
    assert {job.command for job in jobs} == set(JOBS)
    for job in jobs:
        job.save(tmp_path / "job.json")
        assert eddyline.load_job(tmp_path / "job.json") == job == parse(job.words())
        assert getattr(eddyline, type(job).__name__) is type(job)


TEXT = st.text(st.characters(min_codepoint=32, max_codepoint=126, exclude_characters="$\\?"))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


@given(SCALARS | st.lists(SCALARS) | st.sampled_from(["no", "Null", "1e3", "1:30", "my_nets:Net", "é"]))
def test_any_override_survives_a_command_line(value):
    job = eddyline.TrainJob(recipe="r", store="s", out="o", overrides={"model.options.x": value})
    assert parse(job.words()).overrides == {"model": {"options": {"x": value}}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stroe": "s"}, "did you mean store"),
        ({"nproc": 0}, "nproc=0"),
        ({"time_limit": "soon"}, "not a time"),
        ({"overrides": {"train.loss": lambda a, b: a}}, "top of a module"),
        ({"init": "o"}, "both o"),
    ],
)
def test_a_bad_job_is_refused_when_it_is_made(values, message):
    with pytest.raises(eddyline.InputError, match=message):
        eddyline.TrainJob(**{"recipe": "r", "store": "s", "out": "o"} | values)


@pytest.mark.parametrize("text", ["[]", '{"command": "rm"}', '{"command": "collect"}', "{"])
def test_a_file_that_is_no_job_is_refused(tmp_path, text):
    (tmp_path / "job.json").write_text(text)
    assert refusal("run", tmp_path / "job.json")


@pytest.fixture
def format_1(tmp_path):
    """Two job folders and what they need of their runs, as the first release wrote them in /PROJECT."""
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "job-format-1", tmp_path / "project")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace("/PROJECT", str(folder)))
    return folder


def test_job_folders_of_format_1_give_their_status_and_logs(format_1):
    tasks = run_json("status", format_1 / "local")["tasks"]
    assert [row["state"] for row in tasks] == ["done"] * 4 + ["failed"]
    assert (tasks[1]["task"], tasks[1]["seed"], tasks[1]["step"], tasks[1]["of"]) == ("train.1", "1", 2, 2)
    assert "index=7" in tasks[-1]["why"] and "index=7" in run("logs", format_1 / "local").stdout
    assert run_json("status", format_1 / "slurm")["state"] == "done"
    assert run_json("logs", format_1 / "slurm", "--rank", 1)["log"].endswith("_1_log.out")


@pytest.mark.parametrize("name", ["local", "slurm"])
def test_job_folders_of_format_1_collect_to_the_table_that_they_gave(format_1, name):
    before = json.loads((format_1 / name / "summary.json").read_text())
    collected = eddyline.Submission(format_1 / name).collect()
    assert collected.model_dump(include=set(before)) == before
    assert [file.name for file in collected.files] == ["summary.csv", "summary.json", "summary.html"]


def test_a_plan_from_a_later_release_or_another_tool_is_refused(tmp_path):
    (tmp_path / "plan.json").write_text('{"eddyline_format": 99}')
    assert "newer Eddyline" in refusal("status", tmp_path)
    (tmp_path / "plan.json").write_text('{"steps": []}')
    assert "not the plan of an Eddyline job" in refusal("cancel", tmp_path)
    assert "choose a new folder" in refusal("demo", "--out", tmp_path)


def test_a_job_folder_of_format_1_is_retried_from_its_command_lines(format_1):
    assert "s.zarr does not exist" in refusal("retry", format_1 / "local", "--wait")


def test_a_sweep_over_n_is_not_hidden_by_the_number_of_seeds(format_1):
    plan = format_1 / "local" / "plan.json"
    plan.write_text(plan.read_text().replace('"seed":', '"n":'))
    table = eddyline.Submission(plan.parent).collect().to_pandas()
    assert (set(table["sweep.n"]), set(table["n"])) == ({"0", "1"}, {1})
