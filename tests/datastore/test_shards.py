import os
import warnings

import numpy as np
import psutil
import pytest
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st

import datastore
from datastore import InputError
from datastore.convert import manifest, writer
from datastore.format import statistics
from datastore.format.shards import ShardedArray
from datastore.format.verify import faults
from datastore.loading.cache import Loader
from tests.support import convert, flip_bit, save_cubes, solenoidal


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def stored(tmp_path, request):
    fields = solenoidal(14, (19, 35, 13))
    options = writer.WriteOptions(shard_bytes=450_000, compress=request.param)
    return fields, convert(save_cubes(tmp_path / "in", fields), tmp_path / "s", options)


@given(
    st.data(),
    st.sampled_from([(), (5, 140), (9, 33, 17), (17, 3, 130), (1, 1, 1), (23, 90, 70), (1, 400, 333)]),
    st.sampled_from(["f4", "u1"]),
    st.booleans(),
)
def test_any_region_reads_as_numpy_and_zarr_do(tmp_path_factory, data, space, dtype, compress):
    frames, shard_bytes = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([10_000, 300_000, 1 << 22]))
    if np.prod(space) > 100_000:
        frames, shard_bytes = min(frames, 2), max(shard_bytes, 300_000)
    values = np.random.default_rng(0).integers(0, 255, (frames, 2, *space)).astype(dtype)
    values[: data.draw(st.integers(0, 2)), :, *[slice(9)] * len(space[:1])] = np.nan if dtype == "f4" else 0
    dimensions = list("fczyx"[: values.ndim])
    array = ShardedArray.plan(
        tmp_path_factory.mktemp("a"), values.shape, dtype, dimensions, shard_bytes=shard_bytes, compress=compress
    )
    manifest.write_whole(array, values)
    array.write_metadata()
    span, *region = (slice(*sorted(data.draw(st.integers(0, n)) for _ in range(2))) for n in (frames, *space))
    np.testing.assert_array_equal(array.read(span.start, span.stop, region), values[(span, slice(None), *region)])
    np.testing.assert_array_equal(zarr.open_array(array.path, mode="r")[:], values)


def test_plain_zarr_and_xarray_open_a_store(stored):
    fields, store = stored
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        group, dataset = zarr.open_group(store.path, mode="r"), xarray.open_zarr(store.path, chunks=None)
    np.testing.assert_array_equal(group["fields"][:], fields)
    np.testing.assert_array_equal(dataset["fields"].values, fields)
    assert dataset["fields"].dims == ("frame", "channel", "z", "y", "x")
    assert np.isnan(group["fields"].fill_value)
    np.testing.assert_allclose(dataset["time"].values, 9.96 + 0.01 * np.arange(14))
    np.testing.assert_array_equal(dataset["fields"].sel(channel="p").values, fields[:, 3])
    assert {"time", "channel", "z", "y", "x"} <= set(dataset["fields"].coords)
    np.testing.assert_allclose(dataset["x"].values, store.spacing[2] * np.arange(13))


def test_every_flipped_bit_is_an_error_that_names_the_shard(stored):
    _, store = stored
    file = store.fields.file(1)
    size = file.stat().st_size
    for offset in [0, size - 1, size - 20, *np.random.default_rng(0).integers(size, size=20)]:
        flip_bit(file, offset)
        with pytest.raises(InputError, match=file.name):
            store.read()
        with pytest.raises(InputError, match=file.name):  # in pieces, each of which is a part of the shard
            [store.read(frame, frame + 1) for frame in store.fields.frames(1)]
        assert [fault.file for fault in faults(store)] == [file]
        flip_bit(file, offset)
    assert not faults(store)
    for length in (size - 1, size // 2, 0):
        os.truncate(file, length)
        with pytest.raises(InputError, match=file.name):
            store.read(3, 4)


def test_a_missing_shard_is_an_error_but_true_zeros_read(stored, tmp_path):
    _, store = stored
    store.fields.file(2).unlink()
    with pytest.raises(InputError, match=r"c\.2\.0\.0\.0\.0 is missing"):
        store.read()
    zeros = convert(save_cubes(tmp_path / "zeros", np.zeros((3, 4, 8, 8, 8))), tmp_path / "z")
    assert not zeros.read().any()
    assert (zeros.statistics()[1] == 1).all()


@given(st.floats(-1e6, 1e6), st.integers(1, 70_000))
def test_merged_statistics_equal_direct_ones(offset, points):
    values = (np.random.default_rng(points).standard_normal((3, 2, points)) + offset).astype("f4")
    merged = statistics.frame_moments(values).statistics()
    np.testing.assert_allclose(merged.mean, values.mean((0, 2), dtype="f8"), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(merged.std, values.astype("f8").std((0, 2)), rtol=1e-8)


@pytest.mark.parametrize("limit", [0, 1_000_000, 1 << 30])
def test_the_loader_gives_the_same_values_whatever_is_cached(stored, limit):
    fields, store = stored
    mean, std = store.statistics()
    standard = (fields - mean[:, None, None, None]) / std[:, None, None, None]
    loader, files = Loader(store, "all", limit, (mean, std), threads=2), psutil.Process().num_fds()
    region = (slice(3, 11), slice(15, 33), slice(2, 9))
    for start in [*range(10), 0]:
        np.testing.assert_allclose(loader.window(start, 5), standard[start : start + 5], atol=1e-6)
        np.testing.assert_allclose(
            loader.window(start, 5, region), standard[start : start + 5][..., *region], atol=1e-6
        )
    np.testing.assert_allclose(loader.items(np.array([13, 0, 7, 0])), standard[[13, 0, 7, 0]], atol=1e-6)
    assert loader.cached_bytes <= limit
    assert (loader.cached_bytes > 0) == (limit > 0)
    assert psutil.Process().num_fds() == files


def test_a_cached_frame_is_read_once(stored):
    fields, store = stored
    loader = Loader(store, "all")
    loader.window(0, 14)
    os.remove(store.fields.file(0))
    np.testing.assert_array_equal(loader.window(0, 3), fields[:3])
    with pytest.raises(InputError, match="has frames 0:14"):
        loader.window(12, 5)


def test_a_newer_format_is_refused(stored):
    file = stored[1].path / "zarr.json"
    file.write_text(file.read_text().replace('"eddyline_format": 2', '"eddyline_format": 99'))
    with pytest.raises(InputError, match="newer Eddyline"):
        datastore.open(file.parent)
