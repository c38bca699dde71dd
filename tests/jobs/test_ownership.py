"""Every writing command, aimed at generated folders of a user's files with ours and look-alikes mixed in.

Whether it succeeds or refuses, with or without --overwrite, no foreign byte and no input may change.
"""

import functools
import http.server
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch

import datastore
from datastore import InputError
from datastore.common.errors import Failure
from tests.commands import run
from tests.reference.streaming import PlainFNO
from tests.support import save_cubes

EXAMPLES = 16
SHORT = "model.history=1 model.horizon=1"
#: OUT is the target. Every other capital word is an input, or the address of the mirror.
COMMANDS = {
    "convert": "data convert CUBES OUT",
    "simulate": "data simulate points OUT shape=moons",
    "export npy": "data export STORE OUT",
    "export netcdf": "data export STORE OUT.nc --format netcdf",
    "export vtk": "data export STORE OUT --format vtk",
    "plot": "data plot POINTS --out OUT.png",
    "plot unnamed": "data plot POINTS",
    "split": "data split OUT --fractions 0.5,0.25,0.25",
    "fetch": "data fetch fid OUT --mirror MIRROR",
    "train": "train refiner/smoke --store STORE --out OUT train.steps=1 " + SHORT,
    "train --init": "train refiner/smoke --store STORE --out OUT --init RUN train.steps=1 " + SHORT,
    "evaluate": "evaluate RUN --rounds 1 --out OUT",
    "forecast": "forecast RUN --steps 1 --out OUT",
    "sample": "sample SAMPLER -n 4 steps=1 --out OUT",
    "sample png": "sample SAMPLER -n 4 steps=1 --out OUT.png",
    "import": "import CHECKPOINT --out OUT",
    "export": "export STREAMER --submission OUT",
    "report": "report SAMPLER --out OUT.html",
    "report unnamed": "report OUT",
    "collect": "collect OUT",
    "submit": "submit --cluster local --wait --dir OUT -- data info STORE",
    "demo": "demo --out OUT",
}
TAKE_OVERWRITE = ("data convert", "data simulate", "train", "forecast", "sample")
#: A user's files, and near misses of our names. They may lie anywhere, also in a folder of ours.
ANYWHERE = [
    *("notes.txt", "raw/u_0.000.npy", ".lock", ".work/mine", ".partial-draft", "cancelled.txt", "logs/slurm.out"),
    *("report.html", "summary.csv", "summary.json", "summary.html", "fields/README", "points.png", "previews/mine.png"),
    *("checkpoints/epoch-3.pt", "checkpoints/step-1/notes.txt", "evaluations/mine.json", "tensorboard/notes"),
    "evaluations/mine.parts/0.json",
]
#: Our very names, in a folder that another tool wrote.
ELSEWHERE = [
    *("run.json", "config.yaml", "metrics.jsonl", "train.log", "weights.safetensors", "zarr.json", "plan.json"),
    *("checkpoints/step-1/model.safetensors", ".work/plan.json", "fields/c.0.0.0.0.0", "cancelled", "submitted.json"),
    *("u_0.000.npy", "submission.py", "inception-2015-12-05.pt"),
]
BESIDE = ["out.png", "out@4x.png", "out.html", "out.nc", "points.png", ".out.new/mine", ".out.old/mine", ".out.new"]
CONTENTS = [b"mine\n", b'{"name": "another tool", "steps": 3}', b"{}", b"[]", b""]


@pytest.fixture(scope="module")
def made(tmp_path_factory, turbulence, wake):
    """The inputs, and one of each folder and file that we write."""
    folder = tmp_path_factory.mktemp("made")
    save_cubes(folder / "CUBES", datastore.open(turbulence).read(0, 14))
    torch.save(PlainFNO(width=2, modes=(2, 2, 2)).state_dict(), folder / "CHECKPOINT")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in (
            "data convert CUBES STORE",
            "data simulate points POINTS shape=star",
            "train refiner/smoke --store STORE --out RUN train.steps=1 seed=1 " + SHORT,
            "train vtvfm/toy --store POINTS --out SAMPLER train.steps=1 model.width=8 train.validate_every=0",
            f"train streaming/smoke --store {wake} --out STREAMER train.steps=1 train.validate_every=0",
            "submit --cluster local --wait --dir JOB -- data info STORE",
            "evaluate RUN --rounds 1",
            "collect RUN",
        ):
            run(*line.split())
    return folder


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    for name in ("inception-2015-12-05.pt", "cifar10_legacy_tensorflow_train_32.npz"):
        (folder / name).write_text("downloaded")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def contents(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file() or file.is_symlink()]
    return {file: os.readlink(file) if file.is_symlink() else file.read_bytes() for file in files}


def plant(path, chance):
    """Puts a foreign file or link there, unless the place is taken."""
    if os.path.lexists(path) or any(parent.is_file() for parent in path.parents):
        return []
    path.parent.mkdir(parents=True, exist_ok=True)
    if chance.random() < 0.2:
        path.symlink_to(Path("precious.txt").absolute())
    else:
        path.write_bytes(chance.choice(CONTENTS))
    return [path]


def arrange(line, made, chance, example):
    """Fills the current folder. Gives the command's words, and the paths that must not change."""
    inputs = {word: Path(word.lower()) for word in line.split() if (made / word).exists()}
    out, kind = Path("out"), ("absent", "RUN", "STORE", "JOB", "foreign", "foreign", "input", "holder")[example % 8]
    if kind == "holder":
        inputs = {word: out / path for word, path in inputs.items()}
    if kind in ("RUN", "STORE", "JOB"):
        shutil.copytree(made / kind, out)
    for word, path in inputs.items():
        path.parent.mkdir(exist_ok=True)
        (shutil.copytree if (made / word).is_dir() else shutil.copy)(made / word, path)
    Path("precious.txt").write_text("precious")
    kept = [Path("precious.txt"), *inputs.values()]
    if kind == "input" and inputs:
        out.symlink_to(chance.choice(list(inputs.values())))
    elif kind != "absent":
        names = ANYWHERE + ELSEWHERE * 2 if kind == "foreign" else ANYWHERE
        for name in chance.sample(names, chance.choice([1, 1, 2, 6])):
            kept += plant(out / name, chance)
    for name in chance.sample(BESIDE, chance.choice([1, 3]) if example else 0):
        kept += plant(Path(name), chance)
    return [str(inputs.get(word, word)).replace("OUT", "out") for word in line.split()], kept


@pytest.mark.parametrize("name", COMMANDS)
def test_no_foreign_byte_and_no_input_changes(made, mirror, tmp_path, monkeypatch, name):
    line, succeeded = COMMANDS[name].replace("MIRROR", mirror), 0
    for example in range(EXAMPLES):
        (tmp_path / str(example)).mkdir()
        monkeypatch.chdir(tmp_path / str(example))
        words, kept = arrange(line, made, random.Random(f"{name} {example}"), example)
        if name == "demo" and not Path("out").exists():
            continue  # it would run for minutes
        before = contents(*kept)
        for extra in ([], ["--overwrite"]) if line.startswith(TAKE_OVERWRITE) else ([],):
            try:
                run(*words, *extra)
                succeeded += 1
            except (InputError, OSError, Failure):
                pass
            after = contents(*kept)
            changed = [str(file) for file in before if after.get(file) != before[file]]
            assert not changed, f"`{' '.join(words + extra)}` in {Path.cwd()} changed {changed}"
    assert succeeded or name == "demo", "a command that always refuses proves nothing"
