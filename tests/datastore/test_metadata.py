"""What a store says about itself, how its data is identified, and stores of every version."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

import datastore
from datastore import InputError
from datastore.convert.source import Layout
from datastore.format import splits
from datastore.format.digests import frame_digests
from datastore.format.metadata import Axis, Channel, Trajectory
from datastore.format.verify import faults
from tests.commands import run
from tests.datastore.stores import channel_flow, store_of
from tests.support import ROOT, flip_bit

FIXTURES = ROOT / "tests" / "fixtures"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("space", [(4, 7, 6), (7, 6)])
def test_a_store_describes_walls_constants_and_missing_values(tmp_path, space):
    values, layout, constants = channel_flow(space)
    store = store_of(tmp_path / "s", values, layout, constants)
    np.testing.assert_array_equal(store.read(), values)
    np.testing.assert_array_equal(store.constants(1, (slice(2, 5),)), constants[1][..., 2:5])
    y, x = store.meta.axes[-2:]
    assert (y.stretched, y.walls, y.periodic, x.stretched, x.periodic) == (True, (True, True), False, False, True)
    assert store.meta.groups() == {"velocity": dict(zip("xyz"[: len(space)], range(3), strict=False))}
    assert store.meta.masked and store.meta.trajectories[store.trajectory_of(5)].parameters["re"] == 200
    train = np.moveaxis(values[store.windows("train", 1)], 1, 0).reshape(values.shape[1], -1).astype("f8")
    np.testing.assert_allclose(store.meta.statistics.mean, np.nanmean(train, 1), rtol=1e-12)
    np.testing.assert_allclose(store.meta.statistics.std, np.nanstd(train, 1), rtol=1e-10)
    dataset = xarray.open_zarr(store.path, chunks=None)
    np.testing.assert_array_equal(dataset["y"], layout.coordinates[-2])
    np.testing.assert_array_equal(dataset["constants"].sel(constant="heating"), constants[:, 0])
    assert dataset["y"].attrs["units"] == "m" and dataset["channel"].values.tolist() == layout.channels
    cropped = Layout.like(store, "forecast", 1, (slice(0, 4), slice(1, 6))).axes()
    assert (cropped[-2].walls, cropped[-1].periodic, cropped[-1].points[0]) == ((True, False), False, 4)


@pytest.mark.parametrize("compress", [False, True])
def test_a_shard_of_nothing_but_missing_values_reads(tmp_path, compress):
    values = np.random.default_rng(0).standard_normal((10, 2, 5, 6)).astype("f4")
    values[1], values[2] = np.nan, 0
    store = store_of(tmp_path / "s", values, shard_bytes=values[0].nbytes, compress=compress)
    np.testing.assert_array_equal(store.read(), values)
    np.testing.assert_allclose(store.statistics()[1], np.nanstd(values[:7], (0, 2, 3)), rtol=1e-6)
    assert not faults(store) and not store_of(tmp_path / "whole", values[2:]).meta.masked


@pytest.mark.parametrize("bad", [np.inf, -np.inf])
def test_infinity_is_refused_even_beside_missing_values(tmp_path, bad):
    values, layout, constants = channel_flow()
    constants[1, 0, 0, 0, :2] = np.nan, bad
    with pytest.raises(InputError, match="heating of trajectory 1 holds infinite"):
        store_of(tmp_path / "a", values, layout, constants)
    values[1, 0, 0, 0, 0] = bad
    with pytest.raises(InputError, match="frame 1 holds infinite"):
        store_of(tmp_path / "b", values, layout, constants)


def test_descriptions_are_checked_and_hold_plain_values():
    with pytest.raises(ValueError, match="a vector channel names 1"):
        Channel(name="u", role="vector")
    given = {"n": np.int64(1), "re": np.float32(0.5), "pe": np.inf}
    assert Trajectory(start=0, stop=1, parameters=given).model_dump_json().endswith('{"n":1,"re":0.5,"pe":"inf"}}')
    far = (np.arange(30_000, 30_064) * 2 * np.pi / 32_768).astype("f4")
    assert not Axis(name="x", size=64, spacing=2 * np.pi / 32_768, coordinates=far.tolist()).stretched


def test_identity_is_the_same_however_the_store_is_cut_or_compressed(tmp_path):
    values = np.random.default_rng(0).standard_normal((3, 3, 37, 50, 61)).astype("f4")
    values[0, 1, :20] = np.nan
    whole = store_of(tmp_path / "whole", values)
    values[0, 1, :20] = -np.float32(np.nan)
    for name, options in {"thin": {"shard_bytes": 200_000}, "zip": {"shard_bytes": 700_000, "compress": True}}.items():
        store = store_of(tmp_path / name, values, **options)
        assert store.fields.slabs > 1 and store.identity() == whole.identity()
        assert store.version_1_content == whole.version_1_content
        np.testing.assert_array_equal(store.read(), values)
        np.testing.assert_allclose(store.meta.statistics.std, whole.meta.statistics.std, rtol=1e-12)
    assert store_of(tmp_path / "part", values[1:]).frame_digests().tolist() == whole.frame_digests([1, 2]).tolist()


def test_identity_follows_values_and_description(tmp_path):
    values, layout, constants = channel_flow()
    variants = [
        (values, layout, constants),
        (values[..., ::-1, :], layout, constants),
        (values, layout, -constants),
        (values, dataclasses.replace(layout, walls=None), constants),
        (values, dataclasses.replace(layout, time=layout.time + 1), constants),
    ]
    assert len({store_of(tmp_path / str(i), *v).identity().digest() for i, v in enumerate(variants)}) == len(variants)


@pytest.mark.parametrize("shape", [(2,), (3,), (40,), (2, 3, 3), (2, 9, 9), (2, 400, 400), (2, 1, 400, 400)])
def test_any_rearrangement_of_a_frame_changes_its_digest(shape):
    frame = np.random.default_rng(0).standard_normal(shape).astype("f4")
    nudged = frame.copy()
    nudged.flat[-1] = np.nextafter(nudged.flat[-1], np.float32(9))
    others = [-frame, nudged, *(np.flip(frame, axis) for axis, size in enumerate(shape) if size > 1)]
    digests = frame_digests(np.stack([frame, *others, frame])).tolist()
    assert digests[0] == digests[-1] == frame_digests(frame[None])[0] and len(set(digests)) == 1 + len(others)


def test_a_lattice_of_points_has_distinct_digests_and_exact_statistics(tmp_path):
    points = np.indices((200, 150), "f4").reshape(2, -1).T - np.float32(70)
    store = store_of(tmp_path / "s", points, shard_bytes=100_000)
    assert len(np.unique(store.frame_digests())) == len(points)
    np.testing.assert_allclose(store.meta.statistics.std, points[:21_000].astype("f8").std(0), rtol=1e-12)


def test_an_open_store_never_gives_the_frames_of_one_that_replaced_it(tmp_path):
    values = np.random.default_rng(0).standard_normal((6, 2, 3, 4)).astype("f4")
    store = store_of(tmp_path / "s", values)
    run("data", "split", store.path, "--fractions", "0.5,0.5,0")
    store_of(store.path, values, overwrite=True)
    np.testing.assert_array_equal(store.read(), values)
    store_of(store.path, values[::-1], overwrite=True)
    with pytest.raises(InputError, match="was replaced"):
        store.read()


def test_version_1_opens_unchanged_and_is_known_by_its_runs(tmp_path):
    before = contents(FIXTURES / "version-1" / "store")
    old = datastore.open(FIXTURES / "version-1" / "store")
    assert old.meta.eddyline_format == 1 and old.meta.groups() == {"velocity": {"x": 0, "y": 1, "z": 2}}
    assert old.trajectories == [range(12)] and old.periodic == [True] * 3 and not faults(old)
    layout = dataclasses.replace(Layout.like(old, "copy", 12), time=old.per_frame("time"))
    new = store_of(tmp_path / "new", old.read(), layout, compress=True)
    recorded = json.loads((FIXTURES / "version-1" / "run" / "run.json").read_text())["identity"]
    assert old.identity() == new.identity() and old.version_1_identity() == new.version_1_identity() == recorded
    assert store_of(tmp_path / "other", 2 * old.read(), layout).version_1_identity() != recorded
    assert contents(old.path) == before


def test_version_1_stays_version_1_when_it_is_split_or_repaired(tmp_path):
    store = datastore.open(shutil.copytree(FIXTURES / "version-1" / "store", tmp_path / "s"))
    run("data", "split", store.path, "--fractions", "0.5,0.25,0.25")
    times = store.per_frame("time")
    for name in ("time", "frame_mean"):
        flip_bit(store.arrays[name].file(0))
    run("data", "simulate", "fit", store.path, *(f"{key}={value}" for key, value in store.meta.parameters.items()))
    again = datastore.open(store.path)
    assert (again.meta.eddyline_format, again.split("train"), faults(again)) == (1, [range(6)], [])
    np.testing.assert_array_equal(again.per_frame("time"), times)
    np.testing.assert_allclose(again.statistics()[1], again.read(0, 6).std((0, 2, 3, 4)), rtol=1e-5)


def test_version_2_gives_what_it_gave():
    store = datastore.open(FIXTURES / "version-2" / "store")
    expected = np.load(FIXTURES / "version-2" / "values.npz")
    np.testing.assert_array_equal(store.read(), expected["fields"])
    np.testing.assert_array_equal(store.constants(1), expected["constants"][1])
    np.testing.assert_array_equal(frame_digests(store.read()), store.frame_digests())
    assert store.identity().digest() == "4f7793bbd8cd6087" and not faults(store)


def test_digests_never_change():
    """Weights record them, so another digest for the same values would lose the in-sample mark."""
    frames = [np.arange(np.prod(shape), dtype="f4").reshape(1, *shape) for shape in [(3,), (2, 9, 9), (2, 400, 400)]]
    expected = [10094012314132733045, 13023863258891860332, 17393045148482063809]
    assert [int(frame_digests(frame)[0]) for frame in frames] == expected


@pytest.mark.parametrize("document", ["[]", '{"attributes": {"eddyline_format": 2}}', '{"attributes": 3}'])
def test_damaged_metadata_is_one_message(tmp_path, document):
    (tmp_path / "zarr.json").write_text(document)
    with pytest.raises(InputError, match=r"zarr\.json is damaged"):
        datastore.open(tmp_path)


def test_opening_and_reading_a_store_imports_nothing_heavy():
    code = (
        "import sys, datastore, datastore.loading; store = datastore.open(sys.argv[1]); store.read(); store.identity();"
        "print({'zarr', 'torch', 'xarray', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, FIXTURES / "version-2" / "store"]
    assert subprocess.check_output(command, text=True, cwd=ROOT).strip() == "set()"


@given(st.integers(1, 3000), st.integers(1, 7), st.booleans(), st.integers(0, 20), st.integers(0, 20))
def test_stratified_splits_share_out_every_item_and_class(items, classes, in_order, a, b):
    fractions = [min(a, b) / 20, abs(a - b) / 20, 1 - max(a, b) / 20]
    labels = np.random.default_rng(items).integers(classes, size=items)
    labels = np.sort(labels) if in_order else labels
    chosen = [splits.starts(spans, 1) for spans in splits.stratified(items, labels, fractions).values()]
    assert sorted(np.concatenate(chosen)) == list(range(items))
    for frames, share in zip(chosen, fractions, strict=True):
        assert abs(len(frames) - share * items) <= 1
        counts = np.bincount(labels[frames], minlength=classes)
        assert np.abs(counts - share * np.bincount(labels, minlength=classes)).max() <= 2
