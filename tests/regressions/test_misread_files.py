"""Files that were converted into something other than what they hold, or were refused though sound."""

import struct
import subprocess
import sys
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image

import datastore
from tests.commands import refusal, run, run_json

VELOCITY = np.random.default_rng(0).standard_normal((2, 6, 8, 12), np.float32)
FRAMES = VELOCITY.swapaxes(0, 1)
TIME = 0.1 * np.arange(6)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def convert(source, *options):
    run("data", "convert", source, source.parent / "store", *options)
    return datastore.open(source.parent / "store")


def refuse(source, *options):
    return refusal("data", "convert", source, source.parent / "store", *options)


def save_cubes(folder, times, frames=None):
    frames = np.random.default_rng(0).standard_normal((len(times), 4, 3, 4, 5)) if frames is None else frames
    for time, frame in zip(times, frames, strict=True):
        for name, cube in zip("uvwp", frame, strict=True):
            np.save(folder / f"{name}_{time:.3f}.npy", cube)


def save_cutout(path, number, x=None, **attributes):
    with h5py.File(path, "w") as file:
        file[f"Velocity_{number:04}"] = np.full((2, 3, 4 if x is None else len(x), 3), number, "f4")
        file.attrs.update(dataset="isotropic32768", **attributes)
        if x is not None:
            file["zcoor"], file["ycoor"], file["xcoor"] = x[:2], x[:3], x


def test_a_virtual_dataset_is_read_only_while_its_sources_are_there(source, tmp_path):
    with h5py.File(source / "100_0.h5", "w") as file:
        layout = h5py.VirtualLayout(VELOCITY[0].shape, "f4")
        for half, values in enumerate(np.split(VELOCITY[0], 2)):
            with h5py.File(tmp_path / f"part{half}.h5", "w") as part:
                part["values"] = values
            layout[3 * half : 3 * half + 3] = h5py.VirtualSource(f"../part{half}.h5", "values", values.shape)
        file.create_virtual_dataset("u", layout)
        file["v"], file["t"] = VELOCITY[1], TIME
    np.testing.assert_array_equal(convert(source).read(), FRAMES)
    (tmp_path / "part1.h5").unlink()
    assert "part1.h5" in refusal("data", "convert", source, tmp_path / "second")


def test_packed_and_filled_netcdf_is_decoded(source):
    holed = np.where(VELOCITY > 2, np.nan, VELOCITY)
    flow = xr.Dataset({"u": (("t", "y", "x"), holed[0]), "v": (("t", "y", "x"), holed[1])}, {"t": TIME})
    packed = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 1.0, "_FillValue": -32768}
    flow.to_netcdf(source / "flow.nc", engine="h5netcdf", encoding={"u": packed, "v": {"_FillValue": -9999.0}})
    np.testing.assert_allclose(convert(source).read(), holed.swapaxes(0, 1), atol=0.00051)


def test_a_blosc_file_is_read_by_a_fresh_process(source):
    """This process has loaded the filters in order to write the file."""
    smooth = np.broadcast_to(VELOCITY[..., :1], (2, 6, 8, 64))
    with h5py.File(source / "100_0.h5", "w") as file:
        for name, values in zip("uv", smooth, strict=True):
            file.create_dataset(name, data=values, **hdf5plugin.Blosc())
        file["t"] = TIME
    command = [sys.executable, "-m", "jobs", "data", "convert", source, source.parent / "store"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(datastore.open(source.parent / "store").read(), smooth.swapaxes(0, 1))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_the_header_that_numpy_writes_names_the_right_columns(source, delimiter):
    points = VELOCITY.reshape(-1, 3)[:9]
    np.savetxt(source / "points.csv", points, delimiter=delimiter, header="x y z")
    np.testing.assert_array_equal(convert(source, "--channels", "x,y").read(), points[:, :2])


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", "1,50 100,25\n2,50 200,25\n3,50 300,25\n", ["--decimal", ","]),
        ("a.csv", "name,x,y\na,1.5,100.25\nb,2.5,200.25\nc,3.5,300.25\nTotal,7.5,600.75\n", []),
        ("a.csv", "id,x,y\n1,1.5,100.25\n2,2.5,200.25\n3,3.5,300.25\n", []),
        ("a.csv", '"x","y"\n1,1.5,100.25\n2,2.5,200.25\n3,3.5,300.25\n', []),
        ("a.txt", "x   y\n1.5 100.25\n2.5 200.25\n3.5 300.25\n", []),
        ("a.txt", "x|y\n1.5|100.25\n2.5|200.25\n3.5|300.25\n", []),
    ],
    ids=["decimal commas", "total", "id", "unnamed index", "spaces", "bars"],
)
def test_tables_are_read_as_meant(source, name, text, options):
    (source / name).write_text(text)
    assert convert(source, *options).read().tolist() == [[1.5, 100.25], [2.5, 200.25], [3.5, 300.25]]


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("".join(f"{i},{i * i / 8},{-i / 4}\n" for i in range(6)), "an index or a coordinate"),
        ("x,y\n1,2\n5,3\n2,7\n4,1\n12,13\n", "a total or a point"),
    ],
)
def test_a_table_that_may_mean_two_things_is_refused(source, text, doubt):
    (source / "a.csv").write_text(text)
    assert doubt in refuse(source)


@pytest.mark.parametrize("dt", [0.0065, 0.0025, 0.00125])
def test_the_given_step_holds_for_names_that_round_it(source, dt):
    save_cubes(source, 1 + dt * np.arange(14))
    store = convert(source, "--dt", dt)
    assert store.dt == dt and store.trajectories == [range(14)]
    np.testing.assert_allclose(np.diff(store.per_frame("time")), dt)


@pytest.mark.parametrize("options", [[], ["--dt", 0.1]])
def test_a_step_that_really_changes_is_refused(source, options):
    save_cubes(source, np.cumsum([0.1] * 5 + [0.119] * 5))
    assert "the time step changes" in refuse(source, *options)


def picture_path(source):
    (source / "train" / "a").mkdir(parents=True)
    return source / "train" / "a" / "0.png"


def test_a_colour_picture_of_16_bits_is_refused(source):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + np.full(6, 4095, ">u2").tobytes()) * 2))
    picture_path(source).write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    assert "more than 8 bits" in refuse(source)


def test_a_drawing_on_a_transparent_ground_is_seen(source):
    ink = np.zeros((4, 4, 4), "u1")
    ink[..., 3] = 255 * np.eye(4)
    Image.fromarray(ink).save(picture_path(source))
    np.testing.assert_array_equal(convert(source).read()[0], [255 - ink[..., 3]] * 3)


def test_a_photograph_is_upright(source):
    pixels, exif = np.arange(36, dtype="u1").reshape(3, 4, 3), Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to view it
    Image.fromarray(pixels).save(picture_path(source), exif=exif)
    np.testing.assert_array_equal(convert(source).read()[0], np.rot90(pixels, -1).transpose(2, 0, 1))


@pytest.mark.parametrize("mark", [".lock", ".work/notes"])
def test_a_folder_with_another_tools_lock_is_converted(source, mark):
    for name, times in (("early", TIME[:3]), ("late", TIME[3:])):
        (source / name).mkdir()
        save_cubes(source / name, times)
    (source / "late" / mark).parent.mkdir(exist_ok=True)
    (source / "late" / mark).touch()
    assert len(convert(source)) == 6


def test_cutouts_from_different_places_are_not_one_trajectory(source):
    save_cutout(source / "a.h5", 1, x_start=1)
    save_cutout(source / "b.h5", 2, x_start=101)
    assert "different regions" in refuse(source, "--dt", 1, "--spacing", 1)


def test_coordinates_that_float32_rounds_are_even(source):
    cell = 2 * np.pi / 32768
    save_cutout(source / "a.h5", 1, np.float32(cell * np.arange(30_000, 30_064)))
    np.testing.assert_allclose(convert(source, "--dt", 1).spacing, cell, rtol=3e-3)


def test_a_cell_centred_channel_does_not_wrap_across_its_walls(source):
    z, y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in (16, 24, 20)), indexing="ij")
    mean = 4 * y * (1 - y)
    eddies = [np.sin(2 * np.pi * (x + z) + 2 * y + phase) * mean for phase in range(4)]
    save_cubes(source, [0], [0.1 * np.array(eddies) + [mean, 0 * x, 0 * x, 0 * x]])
    store = convert(source, "--axes", "zyx")
    assert store.periodic == [True, False, True]
    assert [axis.walls for axis in store.meta.axes] == [(False, False), (True, True), (False, False)]


def test_snapshots_named_as_splits_stay_those_splits(source):
    for name, rows in (("train", slice(4)), ("test", slice(4, 6))):
        snapshot, tangent = torch.tensor(VELOCITY[:, rows])
        torch.save({"snapshot": snapshot, "terminal_tangent_phys": tangent}, source / f"{name}.pt")
    store = convert(source)
    for name, expected in (("train", FRAMES[:4]), ("test", FRAMES[4:])):
        np.testing.assert_array_equal(store.read()[store.windows(name, 1)], expected)
    assert run_json("data", "info", store.path)["splits"] == {"train": 4, "val": 0, "test": 2}
