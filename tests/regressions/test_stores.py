"""Writing, replacing, splitting and plotting stores."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import datastore
from tests.commands import refusal, run


def save_cubes(folder, frames=10, fields=None):
    fields = np.random.default_rng(0).standard_normal((frames, 4, 8, 8, 8)) if fields is None else fields
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(fields):
        for name, cube in zip("uvwp", frame, strict=True):
            np.save(folder / f"{name}_{number / 100:.3f}.npy", cube)
    return folder


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
@pytest.mark.parametrize("mine", [".work/notes.txt", ".lock"])
def test_a_folder_with_files_named_like_ours_is_not_taken_for_a_store(tmp_path, mine, overwrite):
    source = save_cubes(tmp_path / "cubes")
    put(tmp_path / "project", mine)
    before = contents(tmp_path)
    assert "not a store" in refusal("data", "convert", source, tmp_path / "project", *overwrite)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mine", ["notes.txt", "runs/a/run.json", "fields/notes.txt", ".work/a", ".partial-x"])
def test_overwrite_keeps_a_users_files_inside_the_store(tmp_path, mine):
    command = ("data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "turb")
    run(*command)
    put(tmp_path / "turb", mine)
    before = contents(tmp_path)
    assert "did not write" in refusal(*command, "--overwrite")
    assert contents(tmp_path) == before


def test_overwrite_keeps_a_source_inside_the_store(tmp_path):
    run("data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "turb")
    raw = save_cubes(tmp_path / "turb" / "raw")
    before = contents(tmp_path)
    assert "input" in refusal("data", "convert", raw, tmp_path / "turb", "--overwrite")
    assert contents(tmp_path) == before


def test_converting_again_keeps_a_users_hidden_files_in_and_beside_the_store(tmp_path):
    command = ("data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "s")
    run(*command)
    mine = [".s.new/a", ".s.old/a", "s/.partial-x", "s/.lock"]
    put(tmp_path, *mine[:2])
    run(*command, "--overwrite")
    put(tmp_path, *mine[2:])
    run(*command)
    assert all((tmp_path / name).exists() for name in mine)


def test_overwrite_keeps_custom_splits_or_says_that_they_do_not_fit(tmp_path):
    command = ("data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "s")
    run(*command)
    run("data", "split", tmp_path / "s", "--fractions", "0.4,0.1,0.5")
    run(*command, "--stride", "2", "--overwrite")
    store = datastore.open(tmp_path / "s")
    assert store.split("test") == [range(5, 10)]
    np.testing.assert_allclose(store.statistics()[1], store.read(0, 4).std((0, 2, 3, 4)), rtol=1e-5)
    assert "do not fit" in run(*command, "--frames", "0:7", "--overwrite").stderr


def test_a_plot_keeps_the_users_picture_and_replaces_its_own(cubes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, "cubes.png")
    first, second = (run("data", "plot", cubes, "--frame", frame).stdout.strip() for frame in (0, 1))
    assert (tmp_path / "cubes.png").read_bytes() == b"mine"
    assert first == second and Image.open(first).format == "PNG"
    assert "not written by Eddyline" in refusal("data", "plot", cubes, "--out", "cubes.png")


def test_a_wall_bounded_box_gets_spectra_along_its_homogeneous_axes(tmp_path, monkeypatch):
    fields = np.random.default_rng(0).standard_normal((2, 4, 32, 6, 48))
    options = ("--periodic", "xz", "--axes", "zyx", "--spacing", "0.2,0.02,0.2")
    run("data", "convert", save_cubes(tmp_path / "cubes", fields=fields), tmp_path / "s", *options)
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), savefig(self, *a, **k)))
    run("data", "plot", tmp_path / "s", "--out", tmp_path / "a.png")
    (panel,) = (axes for axes in figures[0].axes if "spectrum" in axes.get_title())
    lowest = [line.get_xdata()[0] for line in panel.lines]
    assert lowest == pytest.approx([2 * np.pi / (32 * 0.2), 2 * np.pi / (48 * 0.2)])
    assert [line.get_label() for line in panel.lines] == ["along z", "along x"]


def test_fractions_hold_out_some_of_every_class(tmp_path):
    for index in range(60):
        path = tmp_path / "pictures" / "train" / "abc"[index // 20] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(path)
    run("data", "convert", tmp_path / "pictures", tmp_path / "s")
    run("data", "split", tmp_path / "s", "--fractions", "0.8,0.1,0.1")
    store = datastore.open(tmp_path / "s")
    for split in ("val", "test"):
        assert np.bincount(store.per_frame("label")[store.windows(split, 1)]).tolist() == [2, 2, 2]


def test_fractions_hold_out_every_part_of_a_sorted_table(tmp_path):
    np.savetxt(tmp_path / "t.csv", np.linspace(0, 1, 1000).reshape(-1, 2), delimiter=",", header="a,b", comments="")
    run("data", "convert", tmp_path / "t.csv", tmp_path / "s")
    run("data", "split", tmp_path / "s", "--fractions", "0.8,0.1,0.1")
    store = datastore.open(tmp_path / "s")
    held_out = store.read()[store.windows("test", 1), 0]
    assert np.histogram(held_out, 5, (0, 1))[0].tolist() == [10] * 5


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_deeply_nested_split_file_gets_one_short_message(cubes, tmp_path, depth):
    store = shutil.copytree(cubes, tmp_path / "s")
    (tmp_path / "split.json").write_text('{"splits": {"train": ' + "[" * depth + "]" * depth + "}}")
    message = refusal("data", "split", store, "--file", tmp_path / "split.json")
    assert "split.json" in message and len(message) < 300


def test_a_damaged_simulation_is_made_again_even_if_it_comes_out_differently(tmp_path):
    command = ("data", "simulate", "points", tmp_path / "s", "frames=100")
    run(*command)
    expected = datastore.open(tmp_path / "s").read()
    group = json.loads((tmp_path / "s" / "zarr.json").read_text())
    group["attributes"]["manifest"]["fields"] = ["0" * 16]  # as if another processor had rounded its values otherwise
    (tmp_path / "s" / "zarr.json").write_text(json.dumps(group))
    (tmp_path / "s" / "fields" / "c.0.0").unlink()
    run(*command)
    run("data", "verify", tmp_path / "s")
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), expected)


def test_damaged_samples_are_drawn_again(tmp_path):
    run("data", "simulate", "points", tmp_path / "points", "frames=500")
    run("train", "vtvfm/smoke", "--store", tmp_path / "points", "--out", tmp_path / "run", "train.steps=1")
    command = ("sample", tmp_path / "run", "-n", 10, "--out", tmp_path / "s")
    run(*command)
    expected = datastore.open(tmp_path / "s").read()
    os.truncate(tmp_path / "s" / "fields" / "c.0.0", 20)
    run(*command)
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), expected)


def test_a_file_system_without_locks_works(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    run("data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "s")
    assert len(datastore.open(tmp_path / "s")) == 10


#: A conversion that stands still once it has begun, on a node with another name.
_ELSEWHERE = """
import socket, sys, threading, numpy
socket.gethostname = lambda: "another-node"
numpy.savez = lambda *arguments, **named: (print(flush=True), threading.Event().wait())
from jobs.main import main
main()
"""


def test_a_second_conversion_is_refused_where_flock_is_local_to_a_node(tmp_path, monkeypatch):
    command = ["data", "convert", save_cubes(tmp_path / "cubes"), tmp_path / "s", "--shard-mb", "0.01"]
    root = Path(datastore.__file__).parent.parent
    with subprocess.Popen([sys.executable, "-c", _ELSEWHERE, *command], stdout=subprocess.PIPE, cwd=root) as first:
        try:
            assert first.stdout.readline()
            monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
            assert "another-node" in refusal(*command)
        finally:
            os.kill(first.pid, signal.SIGKILL)
