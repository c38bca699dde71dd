"""Anyone's arrays: every format value for value, and what the store then knows about them."""

import json
import math
import pickle
import shlex
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import datastore
import eddyline
from datastore import InputError
from datastore.convert import timeline
from datastore.convert.readers import Files, variable
from datastore.convert.readers.memory import Memory
from datastore.convert.selection import Options
from tests.commands import refusal, run, run_json
from tests.datastore import foreign
from tests.datastore.foreign import FLOW, PLANE, T, X, Y, Z
from tests.support import BIN, ROOT, finish, public, solenoidal, start

each_format = pytest.mark.parametrize("write", foreign.WRITERS, ids=lambda write: write.__name__)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {write: tmp_path_factory.mktemp(write.__name__) for write in foreign.WRITERS}
    return {write: (folder, write(folder)) for write, folder in folders.items()}


@pytest.fixture
def converted(sources, tmp_path):
    def convert(write, **options):
        folder, written = sources[write]
        return eddyline.convert(folder, tmp_path / "store", overwrite=True, **written.options | options)

    return convert


def roles(store):
    return [(channel.role, channel.axis) for channel in store.meta.channels]


def parameters(store):
    return [trajectory.parameters for trajectory in store.meta.trajectories]


@each_format
def test_each_format_through_the_command_and_python(sources, write, tmp_path, monkeypatch):
    folder, written = sources[write]
    run("data", "convert", folder, tmp_path / "a", *written.arguments)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    threaded = eddyline.convert(folder, tmp_path / "b", shard_mb=0.01, **written.options)
    for store in (datastore.open(tmp_path / "a"), threaded):
        np.testing.assert_array_equal(store.read(), written.values)
        assert store.channels == written.channels


@each_format
def test_each_format_serves_any_slab_after_pickling(sources, write, tmp_path, monkeypatch):
    folder, written = sources[write]
    selection = pickle.loads(pickle.dumps(Files([folder], Options(**written.options, stride=2)).open(tmp_path)))
    monkeypatch.setattr(variable, "PIECE_BYTES", 200)
    region = (slice(1, 3), slice(0, 3), slice(2, 5))[-len(selection.layout.space) :]
    thinned = written.values[(..., *[slice(None, None, 2)] * len(region))]
    np.testing.assert_array_equal(selection.read(range(2, 5), region), thinned[(slice(2, 5), ..., *region)])


def test_every_format_on_mpi_ranks(sources, tmp_path):
    work = [(str(folder), str(tmp_path / write.__name__), done.options) for write, (folder, done) in sources.items()]
    program = (
        "import eddyline, json, sys\n"
        "for source, store, options in json.loads(sys.argv[1]):\n"
        "    eddyline.convert(source, store, shard_mb=0.001, **options)"
    )
    finish(start("-c", program, json.dumps(work), program=[BIN / "mpiexec", "-n", 2, sys.executable], cwd=ROOT))
    for write, (_, written) in sources.items():
        np.testing.assert_array_equal(datastore.open(tmp_path / write.__name__).read(), written.values)
    assert datastore.open(tmp_path / "netcdf4").fields.shards > 2


@given(st.permutations("ntczyx"), st.integers(1, 3), st.integers(1, 2), st.sampled_from([40, 700, 1 << 20]))
def test_any_axis_order_in_pieces_of_any_size(order, stride, every, piece_bytes):
    values = FLOW.reshape(2, 3, *FLOW.shape[1:])
    options = Options(dims=order, names="u,v,w,p", channels="p,v", stride=stride, crop="1:,:,2:", frames=f"::{every}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variable, "PIECE_BYTES", piece_bytes)
        selection = Memory(values.transpose(["ntczyx".index(axis) for axis in order]), options).open(ROOT)
        found = selection.read(range(selection.layout.frames))
    np.testing.assert_array_equal(found, np.concatenate(values[:, ::every, [3, 1], 1::stride, ::stride, 2::stride]))


def test_a_slab_takes_no_more_memory_than_a_piece(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", data=np.ones((1, 96, 96, 96), "f4"), chunks=(1, 4, 96, 96))
    selection = Files([tmp_path], Options(dims="t,x,y,z")).open(tmp_path)
    monkeypatch.setattr(variable, "PIECE_BYTES", 1 << 18)
    tracemalloc.start()
    slab = selection.read(range(1), (slice(8, 16), slice(0, 96), slice(0, 96)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert slab.all() and peak < 2 * slab.nbytes


def test_named_dimensions_bring_coordinates_times_and_roles(converted):
    store = converted(foreign.netcdf4, crop=":,2:,:")
    for axis, points in zip(store.meta.axes, (Z, Y[2:], X), strict=True):
        np.testing.assert_array_equal(axis.points, points)
    assert [axis.stretched for axis in store.meta.axes] == [False, True, False] and store.dt == 0.25
    assert roles(store) == [("vector", "x"), ("vector", "y"), ("vector", "z"), ("scalar", "")]
    dated = converted(foreign.netcdf_per_frame)
    assert (dated.dt, dated.meta.time_unit) == (43200, "s") and dated.meta.parameters["time_origin"][
        :10
    ] == "2024-02-28"


def test_runs_bring_their_parameters(converted, tmp_path):
    store = converted(foreign.npz_per_run)
    assert parameters(store) == [{"name": "Re90", "re": 90}, {"name": "Re100", "re": 100}]
    assert store.trajectories == [range(3), range(3, 6)] and store.dt == 0.25
    (tmp_path / "in").mkdir()
    for name, re, offset in (("a_aoa=-2.5", 1e3, 0), ("b_aoa=-2.5", 2e3, 1.5)):
        foreign.dataset(time=T + offset).assign_attrs(Re=re, seed=7).to_netcdf(tmp_path / "in" / f"{name}.nc")
    found = parameters(eddyline.convert(tmp_path / "in", tmp_path / "b"))
    assert [(each["re"], each["aoa"], len(each)) for each in found] == [(1e3, -2.5, 3), (2e3, -2.5, 3)]


@pytest.mark.parametrize(
    ("names", "lengths", "dt"),
    [
        ([f"run{r}_{f:03}" for r in (1, 2) for f in range(3)], [3, 3], 1),
        ([f"snap_{100 * f}_t{f / 8}" for f in range(6)], [6], 0.125),
        ([f"Re{r}_{f}" for r in (50, 100) for f in range(8, 11)], [3, 3], 1),
        ([f"{r}/frame-{f}" for r in "ab" for f in range(3)], [3, 3], 1),
        ([f"fr{f}_step={10 * f}" for f in range(6)], [6], 1),
        ([f"w_{f}" for f in (-0.2, -0.1, 0.0, 0.1, 5.0, 5.1)], [4, 2], 0.1),
    ],
)
def test_names_order_frames_into_runs(tmp_path, names, lengths, dt):
    for name, frame in zip(names, PLANE, strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "in" / f"{name}.npy", frame)
    store = eddyline.convert(tmp_path / "in", tmp_path / "s", dims="c,y,x", names="u,v")
    np.testing.assert_array_equal(store.read(), PLANE)
    assert list(map(len, store.trajectories)) == lengths and store.dt == dt


def test_files_of_variables_a_constant_and_coordinates(tmp_path):
    for name, values in {"v": PLANE[:, 1], "u": PLANE[:, 0], "solid": PLANE[0, 0] > 0, "x": X, "t": T}.items():
        np.save(tmp_path / f"{name}.npy", values)
    store = eddyline.convert(tmp_path, tmp_path / "s", dims="t,y,x")
    np.testing.assert_array_equal(store.read(), PLANE)
    np.testing.assert_array_equal(store.constants()[0], PLANE[0, 0] > 0)
    assert (store.dt, store.spacing) == (0.25, [1, 0.5])


def test_names_follow_the_order_of_the_variables_across_files(converted):
    store = converted(foreign.netcdf3_per_variable, var=["w", "p", "u"], names="a,b,c")
    np.testing.assert_array_equal(store.read(), FLOW[:, [2, 3, 0]])


def test_fields_and_counts_with_the_names_of_coordinates(tmp_path):
    weather = xr.Dataset({"t": (("time", "lat", "lon"), PLANE[:, 0]), "z": (("time", "lat", "lon"), PLANE[:, 1])})
    np.testing.assert_array_equal(eddyline.convert(weather, tmp_path / "a").read(), PLANE)
    assert eddyline.convert(weather.isel(time=0), tmp_path / "b").channels == ["t", "z"]
    foreign.scipy.io.savemat(tmp_path / "a.mat", {"w": PLANE[:, 0], "nx": 9, "nt": 6, "dt": 0.5, "dx": 2.0, "Re": 40})
    store = eddyline.convert(tmp_path / "a.mat", tmp_path / "c", dims="t,y,x")
    assert (store.dt, store.spacing, parameters(store)) == (0.5, [1, 2], [{"re": 40}])


def test_a_mark_in_double_precision_finds_single_precision_values(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["q"] = np.where(PLANE[:, 0] > 1, np.float32(-999.9), PLANE[:, 0])
        file["q"].attrs["missing_value"] = -999.9
    store = eddyline.convert(tmp_path / "a.h5", tmp_path / "s", dims="t,y,x")
    np.testing.assert_array_equal(np.isnan(store.read()[:, 0]), PLANE[:, 0] > 1)


def test_a_vertical_plane_keeps_its_vector(tmp_path):
    plane = foreign.dataset().isel(y=0, drop=True).rename(p="vorticity")
    store = eddyline.convert(plane, tmp_path / "s")
    np.testing.assert_array_equal(store.read(), FLOW[:, :, :, 0][:, [0, 2, 1, 3]])
    assert store.channels == ["u", "w", "v", "vorticity"]
    assert roles(store) == [("vector", "x"), ("vector", "y"), ("vector", "z"), ("axial", "z")]


def test_samples_without_time_are_snapshots_with_their_splits(tmp_path):
    np.save(tmp_path / "ns_test.npy", PLANE[4:, 0])
    np.save(tmp_path / "ns_train.npy", PLANE[:4, 0])
    store = eddyline.convert(tmp_path, tmp_path / "s", dims="n,y,x")
    np.testing.assert_array_equal(store.read(), PLANE[:, :1])
    assert (store.kind, store.split("train"), store.split("test")) == ("snapshots", [range(4)], [range(4, 6)])


def test_the_well(tmp_path):
    for split, flow, re in (("valid", -FLOW, (3.0, 4.0)), ("train", FLOW, (1.0, 2.0))):
        foreign.save_well(tmp_path / "flow" / "data" / split / "flow.hdf5", flow, re)
    store = eddyline.convert(tmp_path / "flow", tmp_path / "s", var=["velocity", "heating"])
    np.testing.assert_array_equal(store.read(), np.concatenate([FLOW, -FLOW])[:, :3])
    np.testing.assert_array_equal(store.constants(3)[0], np.broadcast_to(np.float32(Y)[:, None], (5, 7, 9)))
    assert [each["re"] for each in parameters(store)] == [1, 2, 3, 4]
    assert store.split("val") == [range(6, 9), range(9, 12)] and store.periodic == [True, False, True]
    assert store.meta.axes[1].walls == (True, True)


@pytest.mark.parametrize("writer", ["theirs", "ours"])
def test_the_well_reads_as_its_own_loader_reads_it(tmp_path, writer):
    loader = pytest.importorskip("the_well.data.datasets")
    path = tmp_path / "flow" / "data" / "train" / "flow.hdf5"
    foreign.save_well(path)
    if writer == "theirs":
        pytest.importorskip("the_well.utils.dummy_data").write_dummy_data(path)
    store = eddyline.convert(tmp_path / "flow", tmp_path / "s")
    frames = len(store.trajectories[0])
    theirs = loader.WellDataset(path=str(path.parent), n_steps_input=frames - 1, use_normalization=False)
    assert len(theirs) == len(store.trajectories) == 2
    assert [name for order in theirs.metadata.field_names.values() for name in order] == store.channels
    for index, span in enumerate(store.trajectories):
        sample = theirs[index]
        values = torch.cat([sample["input_fields"], sample["output_fields"]]).numpy()
        np.testing.assert_array_equal(store.read(span.start, span.stop), [frame.T for frame in values])
        np.testing.assert_array_equal(store.constants(index), sample["constant_fields"].numpy().T)
        ends = sample["boundary_conditions"].flip(0).tolist()
        wall, periodic = (loader.BoundaryCondition[name].value for name in ("WALL", "PERIODIC"))
        assert [axis.walls for axis in store.meta.axes] == [(low == wall, high == wall) for low, high in ends]
        assert store.periodic == [low == periodic for low, _ in ends]


def test_what_each_solver_says_of_its_grid(converted):
    store = converted(foreign.fluidsim)
    assert (store.spacing, store.periodic, store.dt) == ([0.1, 1, 0.5], [True] * 3, 0.25)
    assert parameters(store)[0]["viscosity"] == 0.001 and store.roles == ["vector"] * 3 + ["scalar"]
    store = converted(foreign.channelflow)
    assert store.periodic == [True, False, True] and store.meta.axes[1].walls == (True, True)
    store = converted(foreign.pdebench)
    assert store.periodic == [True] * 3 and store.dt == 0.25 and len(store.trajectories) == 2
    store = converted(foreign.jhtdb_channel)
    assert store.dt == 0.0065 and store.meta.axes[1].coordinates == tuple(Y)
    store = converted(foreign.jhtdb_magnetic)
    assert store.dt == 0.0025 and store.meta.groups("axial") == {"b": {"x": 3, "y": 4, "z": 5}}
    np.testing.assert_allclose(store.spacing, 2 * math.pi / 1024)


def test_boundaries_are_measured_in_any_units(tmp_path):
    flow = solenoidal(3, (16, 24, 32))[..., :15, :]
    assert eddyline.convert(flow, tmp_path / "a", dims="t,c,z,y,x", names="u,v,w,p").periodic == [True, False, True]
    scalars = flow[:, 2:] * np.float32([1e-4, 1e3]).reshape(2, 1, 1, 1) + np.float32([0, 1e5]).reshape(2, 1, 1, 1)
    assert eddyline.convert(scalars, tmp_path / "b", dims="t,c,z,y,x").periodic == [True, False, True]


def test_a_channel_whose_wall_layers_are_unresolved_does_not_wrap(tmp_path):
    eddies = solenoidal(3, (16, 48, 24))[:, :3, :, :24]
    eddies[:, 0] += np.float32([14, 18, *[19] * 20, 18, 14])[:, None]
    assert eddyline.convert(eddies, tmp_path / "s", dims="t,c,z,y,x", names="u,v,w").periodic == [True, False, True]


@pytest.mark.parametrize("offset", [0, 0.5])
def test_a_periodic_flow_at_rest_on_the_boundary_has_no_wall(tmp_path, offset):
    y, x = (np.mgrid[:32, :24] + offset) * 2 * np.pi / np.reshape([32, 24], (2, 1, 1))
    store = eddyline.convert([np.sin(y) * (2 + np.cos(x + 1)), 0 * x], tmp_path / "s", dims="c,y,x", names="u,v")
    assert store.periodic == [True, True] and not any(store.meta.axes[0].walls)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("jhtdb_mhd_32.h5", ["u00000"]),
        ("channelflow.nc", ["Velocity_X", "Velocity_Y", "Velocity_Z"]),
        ("state_phys_t0015.020.nc", ["state_phys/vx", "state_phys/vy", "state_phys/vz"]),
    ],
)
def test_real_solver_files(tmp_path, name, reference):
    store = eddyline.convert(public(f"foreign/{name}"), tmp_path / "s")
    with h5py.File(public(f"foreign/{name}")) as file:
        np.testing.assert_array_equal(store.read(), np.float32([file[key] for key in reference]).reshape(store.shape))
    assert store.periodic == [True, name != "channelflow.nc", True] and store.roles == ["vector"] * 3
    velocity = store.read()[0].astype("f8")
    terms = [np.gradient(velocity[2 - i], axis.points, axis=i) for i, axis in enumerate(store.meta.axes)]
    assert np.std(sum(terms)) < 0.4 * math.sqrt(sum(map(np.var, terms)))  # so the axes and their lengths are right


def test_the_real_sample_of_the_well(tmp_path):
    store = eddyline.convert(public("foreign/well_dummy.hdf5"), tmp_path / "s")
    with h5py.File(public("foreign/well_dummy.hdf5")) as file:
        np.testing.assert_array_equal(store.read(), np.concatenate(file["t1_fields/field"]).transpose(0, 3, 2, 1))
        np.testing.assert_array_equal(store.constants(1)[0], file["t0_fields/constant_field"][1].T)
    assert not any(store.periodic) and parameters(store)[1]["b"] == 0.75


def test_arrays_in_memory(tmp_path):
    labelled = foreign.dataset().to_dataarray("channel")
    bare = {"dims": "t,c,z,y,x", "names": "u,v,w,p"}
    for index, (data, options) in enumerate([(labelled, {}), (torch.tensor(FLOW, requires_grad=True), bare)]):
        store = eddyline.convert(data, tmp_path / str(index), **options)
        np.testing.assert_array_equal(store.read(), FLOW)
        assert store.channels == foreign.UVWP
    with pytest.raises(InputError, match="overwrite"):
        eddyline.convert(FLOW + 1, tmp_path / "1", **bare)
    with pytest.raises(InputError, match="does not say which axis is which"):
        eddyline.convert(FLOW, tmp_path / "2")
    masked = eddyline.convert(np.ma.masked_greater(FLOW, 2), tmp_path / "3", **bare)
    np.testing.assert_array_equal(np.isnan(masked.read()), FLOW > 2)


def test_nan_is_missing_only_where_the_source_or_the_user_says_so(tmp_path):
    holed = np.where(FLOW > 2, np.nan, FLOW)
    np.save(tmp_path / "a.npy", holed)
    foreign.dataset(holed).to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"u": {"_FillValue": -99.0}})
    assert "--missing mask" in refusal("data", "convert", tmp_path / "a.npy", tmp_path / "s", "--dims", "t,c,z,y,x")
    assert "NaN" in refusal("data", "convert", tmp_path / "a.zarr", tmp_path / "t", "--missing", "refuse")
    asked = eddyline.convert(tmp_path / "a.npy", tmp_path / "u", dims="t,c,z,y,x", missing="mask")
    for store in (asked, eddyline.convert(tmp_path / "a.zarr", tmp_path / "v")):
        np.testing.assert_array_equal(store.read(), holed)
        assert store.meta.masked


def test_inspect_gives_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("my flow.h5", "w") as file:
        file["velocity"], file["x"], file["y"] = FLOW[:, :3].transpose(0, 4, 3, 2, 1), X, Y
    message = refusal("data", "convert", "my flow.h5", "s")
    assert "--dims" in message and "eddyline data inspect" in message
    found = run_json("data", "inspect", "my flow.h5")
    assert found["variables"][0]["shape"] == [6, 9, 7, 5, 3] and "only a guess" in found["notes"][0]
    assert found["command"] in run("data", "inspect", "my flow.h5").stdout
    run(*shlex.split(found["command"])[1:])
    np.testing.assert_array_equal(datastore.open("my flow.zarr").read(), FLOW[:, :3])
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "a.vtk").write_text("# vtk DataFile")
    assert "eddyline data inspect other" in refusal("data", "convert", "other", "t")
    assert "1 .vtk" in run("data", "inspect", "other").stdout


def test_inspect_knows_the_layout_of_the_fno_papers(sources):
    assert run_json("data", "inspect", sources[foreign.mat][0])["command"].endswith("--dims n,x,y,t")


def _staggered(folder):
    flow = foreign.dataset()
    flow.assign(u=flow.u.rename(x="xu").assign_coords(xu=X + 0.25)).to_netcdf(folder / "a.nc")


def _truncated(name, save):
    def write(folder):
        save(folder / name)
        (folder / name).write_bytes((folder / name).read_bytes()[:-700])

    return write


def _two(first, second):
    return lambda folder: [data.to_netcdf(folder / f"{name}.nc") for name, data in (("a", first), ("b", second))]


def _npz(**arrays):
    return lambda folder: np.savez(folder / "a.npz", **arrays)


def _frames(*names):
    return lambda folder: [np.save(folder / f"{name}.npy", PLANE[0, 0]) for name in names]


BAD = {
    "staggered": (_staggered, None),
    "do not tell its axes": (lambda f: xr.Dataset({"u": (("i", "j", "k"), FLOW[0, 0])}).to_netcdf(f / "a.nc"), None),
    "a.nc is truncated": (_truncated("a.nc", lambda path: foreign.dataset().to_netcdf(path, engine="scipy")), None),
    "b.nc is truncated": (_truncated("b.nc", foreign.dataset().to_netcdf), None),
    "a.npz is truncated": (_truncated("a.npz", lambda path: np.savez(path, u=FLOW)), "t,c,z,y,x"),
    "a.mat is truncated": (_truncated("a.mat", lambda path: foreign.scipy.io.savemat(path, {"u": FLOW})), "t,c,z,y,x"),
    "their y differ": (_two(foreign.dataset(), foreign.dataset().assign_coords(y=Y + 1)), None),
    "both have with --var": (_two(foreign.dataset(), foreign.dataset().drop_vars("p")), None),
    "a store has one": (_two(foreign.dataset(), foreign.dataset(time=2 * T)), None),
    "time step changes": (lambda f: foreign.dataset(time=T**1.2).to_netcdf(f / "a.nc"), None),
    "names 3 axes": (_npz(u=FLOW), "t,y,x"),
    "that axis has 7 points": (_npz(u=PLANE[:, 0], x=X), "t,x,y"),
    "changes along another axis": (_npz(u=PLANE[:, 0], x=np.meshgrid(X, Y)[0]), "t,x,y"),
    "has 6 times": (_npz(u=PLANE[:, 0], t=T), "y,t,x"),
    "not real numbers": (_npz(u=PLANE[:, 0] * 1j), "t,y,x"),
    "not on the grid": (_npz(u=PLANE[:, 0], v=PLANE[:, 1, :, 1:]), "t,y,x"),
    "frames are missing": (_frames("w1", "w2", "w4", "w5"), "y,x"),
    "are the same frame": (_frames("w1", "w2", "w02"), "y,x"),
    "different frames": (_frames("u1", "u2", "u3", "v1", "v2"), "y,x"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arrays_are_named(tmp_path, message):
    write, dims = BAD[message]
    (tmp_path / "in").mkdir()
    write(tmp_path / "in")
    with pytest.raises(InputError, match=message):
        eddyline.convert(tmp_path / "in", tmp_path / "s", dims=dims)


@given(st.integers(201, 9000), st.integers(3, 60), st.integers(0, 10**6))
def test_rounded_stamps_are_one_trajectory_until_one_goes_missing(hundredths, count, first):
    dt = hundredths * 1e-5
    stamps = (first * 1e-4 + dt * np.arange(count)).round(3)
    assert timeline.divide(stamps, False, str)[0] == [range(count)]
    np.testing.assert_allclose(np.diff(timeline.with_step(stamps, dt)), dt, rtol=1e-6)
    if count > 8 and dt > 0.003:
        with pytest.raises(InputError, match="frames are missing"):
            timeline.divide(np.delete(stamps, count // 2), False, str)
