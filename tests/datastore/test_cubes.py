import itertools
import json
import math
import time

import numpy as np
import pytest

import datastore
from datastore import InputError
from datastore.export import export
from datastore.format import splits
from datastore.physics.navier_stokes import NavierStokes, taylor_green
from datastore.physics.spectral import SpectralGrid
from tests.commands import refusal, run, run_json
from tests.support import convert, save_cubes, solenoidal

FIELDS = solenoidal(8)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_any_axis_order_is_measured_and_exported_back(tmp_path, axes):
    source = save_cubes(tmp_path / "in", FIELDS.transpose(0, 1, *(2 + a for a in axes)))
    store = convert(source, tmp_path / "s")
    np.testing.assert_array_equal(store.read(), FIELDS)
    assert store.periodic == [True] * 3 and store.dt == 0.01
    np.testing.assert_allclose(store.spacing, [2 * math.pi / n for n in (12, 16, 20)])
    assert export(store, tmp_path / "out") == 32
    for file in source.iterdir():
        np.testing.assert_array_equal(np.load(tmp_path / "out" / file.name), np.load(file))


def test_the_taylor_green_layout_and_its_repeated_layer(tmp_path):
    fields = solenoidal(12, (16, 32, 32))
    fields = np.concatenate([fields, fields[:, :, :1]], 2).astype("f8")
    (tmp_path / "in").mkdir()
    for (number, frame), channel in itertools.product(enumerate(fields), range(4)):
        np.save(tmp_path / "in" / f"img_{'uvwp'[channel]}_dns{number}.npy", frame[channel])
    store = convert(tmp_path / "in", tmp_path / "s", dt=0.5)
    np.testing.assert_array_equal(store.read(), fields)
    assert store.periodic == [False, True, True] and store.dt == 0.5
    assert convert(tmp_path / "in", tmp_path / "cropped", crop=":16,:,:").periodic == [True] * 3
    export(store, tmp_path / "out")
    assert {f.name for f in (tmp_path / "out").iterdir()} == {f.name for f in (tmp_path / "in").iterdir()}


def test_what_the_data_cannot_tell_is_said(tmp_path):
    noise = np.random.default_rng(0).standard_normal((2, 4, 16, 16, 16))
    store = convert(save_cubes(tmp_path / "noise", noise), tmp_path / "a")
    assert store.meta.transposition == [0, 1, 2] and not any(store.periodic)
    assert sum("cannot" in note for note in store.meta.provenance.notes) == 2
    box = SpectralGrid((16,) * 3)
    first = NavierStokes(box, 0).fields(taylor_green(box))[None].numpy()
    notes = convert(save_cubes(tmp_path / "tgv", first), tmp_path / "b").meta.provenance.notes
    assert "cannot tell which axis" in notes[0]
    told = convert(tmp_path / "noise", tmp_path / "c", axes="xyz", periodic="xy")
    np.testing.assert_array_equal(told.read(), noise.transpose(0, 1, 4, 3, 2).astype("f4"))
    assert told.periodic == [False, True, True]


def test_a_sub_box_is_not_periodic(tmp_path):
    fields = solenoidal(3, (32, 32, 32))[..., :20, :, :24]
    assert convert(save_cubes(tmp_path / "in", fields), tmp_path / "s").periodic == [False, True, False]


@pytest.mark.parametrize("change", [np.asfortranarray, lambda a: a.astype(">f4"), lambda a: a.astype("f8")])
def test_ordinary_variation_gives_the_same_store(tmp_path, change):
    clean = convert(save_cubes(tmp_path / "clean", FIELDS), tmp_path / "a")
    source = save_cubes(tmp_path / "données brutes (2)", FIELDS, save=lambda path, a: np.save(path, change(a)))
    for file in list(source.glob("u_*")):
        file.rename(file.with_name(file.name.upper()))
    for stray in (".DS_Store", "._u_9.960.npy", "notes.txt", "Thumbs.db", "mean.npy", "log.csv"):
        (source / stray).write_bytes(b"1,2\n" * 9)
    for path in (*source.iterdir(), source):
        path.chmod(0o555)
    before = sorted(source.iterdir())
    store = convert(source, tmp_path / "résultat 1")
    assert store.identity() == clean.identity()
    assert sorted(source.iterdir()) == before


def test_selection(tmp_path):
    source = save_cubes(tmp_path / "in", FIELDS)
    options = ["--channels", "w,u", "--frames", "1:7:2", "--crop", ":,2:10,:", "--stride", "2", "--dt", "0.5"]
    info = run_json("data", "convert", source, tmp_path / "s", *options)
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), FIELDS[1:7:2, [2, 0], ::2, 2:10:2, ::2])
    assert (info["periodic"], info["dt"]) == ([True, False, True], 1.0)
    np.testing.assert_allclose(info["spacing"], [4 * math.pi / n for n in (12, 16, 20)])
    assert "does not fit" in refusal("data", "convert", source, tmp_path / "t", "--crop", "0:99")


def test_gaps(tmp_path):
    far = convert(save_cubes(tmp_path / "far", FIELDS, [5, 5.01, 5.02, 9.98, 9.99, 10, 10.01, 10.02]), tmp_path / "a")
    assert far.trajectories == [range(3), range(3, 8)] and far.dt == 0.01
    assert far.per_frame("trajectory").tolist() == [0, 0, 0, 1, 1, 1, 1, 1]
    assert far.windows("all", 3).tolist() == [0, 3, 4, 5]
    near = save_cubes(tmp_path / "near", FIELDS[:4], [1, 1.01, 1.04, 1.05])
    assert len(convert(near, tmp_path / "b", split_gaps=True).trajectories) == 2


def lie_about_size(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6,) * 3})


DAMAGE = {
    "missing between t = 9.98": lambda path: [f.unlink() for f in path.parent.glob("*_9.990.npy")],
    "v_9.990.npy is missing": lambda path: path.unlink(),
    "v_9.990.npy has shape (12, 16, 19)": lambda path: np.save(path, np.load(path)[..., 1:]),
    "v_9.990.npy is truncated": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "v_9.990.npy is trunc": lambda path: path.write_bytes(b""),
    "v_9.990.npy is tr": lie_about_size,
    "v_9.990.npy is t": lambda path: np.save(path, np.full((2, 2, 2), None)),
    "v_9.990.npy holds NaN": lambda path: np.save(path, np.where(np.load(path) > 1, np.nan, 0)),
    "v_9.990.npy holds infinite": lambda path: np.save(path, np.full((12, 16, 20), 1e300)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_input_is_named_and_leaves_nothing_that_opens(tmp_path, message):
    source = save_cubes(tmp_path / "in", FIELDS)
    DAMAGE[message](source / "v_9.990.npy")
    assert message in refusal("data", "convert", source, tmp_path / "s")
    with pytest.raises(InputError):
        datastore.open(tmp_path / "s")
    np.testing.assert_array_equal(convert(save_cubes(source, FIELDS), tmp_path / "s").read(), FIELDS)


def test_nothing_is_overwritten_unless_asked(tmp_path):
    first, second = save_cubes(tmp_path / "a", FIELDS), save_cubes(tmp_path / "b", FIELDS[:5])
    store = convert(first, tmp_path / "s")
    assert "--overwrite" in refusal("data", "convert", second, store.path)
    assert "is not a store" in refusal("data", "convert", first, second, "--overwrite")
    assert "is not empty" in refusal("data", "export", store.path, second)
    np.save(second / "p_9.990.npy", FIELDS[0, 0] * np.nan)
    refusal("data", "convert", second, store.path, "--overwrite")
    np.testing.assert_array_equal(datastore.open(store.path).read(), FIELDS)
    run("data", "convert", save_cubes(second, FIELDS[:5]), store.path, "--overwrite")
    assert len(datastore.open(store.path)) == 5
    assert sorted(p.name for p in tmp_path.iterdir()) == ["a", "b", "s"]


def test_splits_change_the_statistics_and_no_shard(tmp_path):
    fields = solenoidal(30, (8, 8, 8)) + np.arange(30, dtype="f4").reshape(-1, 1, 1, 1, 1)
    store = convert(save_cubes(tmp_path / "in", fields), tmp_path / "s")
    assert [store.split(name) for name in splits.NAMES] == [[range(21)], [range(21, 26)], [range(26, 30)]]
    written = store.fields.file(0).stat().st_mtime_ns
    time.sleep(0.01)
    mean = run_json("data", "split", store.path, "--fractions", "0.5,0.2,0.3")["mean"]
    np.testing.assert_allclose(mean, fields[:15].mean((0, 2, 3, 4), dtype="f8"))
    theirs = {
        "metadata": {"input_length": 2, "output_length": 2},
        "splits": {"train": [0, 3, ["10.060", "10.070", "10.080", "10.090"]], "val": [[20, 21, 22, 23]], "test": [24]},
        "test_sequences": [{"frame_range": [22, 30], "supports_ar_rounds": 3}],
    }
    (tmp_path / "split.json").write_text(json.dumps(theirs))
    run("data", "split", store.path, "--file", tmp_path / "split.json")
    store = datastore.open(store.path)
    assert store.windows("train", 4).tolist() == [0, 3, 10] and store.split("test") == [range(22, 30)]
    np.testing.assert_allclose(store.statistics()[1], fields[[*range(7), *range(10, 14)]].std((0, 2, 3, 4)), rtol=1e-5)
    assert store.fields.file(0).stat().st_mtime_ns == written
    (tmp_path / "split.json").write_text(json.dumps(theirs | {"test_sequences": [{"frame_range": [22, 31]}]}))
    assert "22:31" in refusal("data", "split", store.path, "--file", tmp_path / "split.json")
    (tmp_path / "split.json").write_text(json.dumps(theirs | {"splits": {"train": [0, None]}}))
    assert "lists null, which is neither" in refusal("data", "split", store.path, "--file", tmp_path / "split.json")
