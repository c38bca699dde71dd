"""Exports, read back by xarray and by VTK itself."""

from xml.etree import ElementTree

import numpy as np
import pytest
import xarray
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLRectilinearGridReader

from datastore import InputError
from datastore.convert.source import Layout
from datastore.export import export
from tests.datastore.stores import channel_flow, store_of


@pytest.mark.parametrize("space", [(4, 7, 6), (7, 6)])
@pytest.mark.parametrize("lengths", [(5, 5), (4, 6)])
def test_xarray_reads_netcdf_with_times_coordinates_and_parameters(tmp_path, space, lengths):
    values, layout, constants = channel_flow(space, lengths)
    store = store_of(tmp_path / "s", values, layout, constants, shard_bytes=3 * values[0].nbytes)
    assert export(store, tmp_path / "flow.nc", "netcdf") == 1
    with xarray.open_dataset(tmp_path / "flow.nc") as dataset:
        leading = ("trajectory", "time") if lengths == (5, 5) else ("frame",)
        assert dataset["T"].dims == (*leading, *"zyx"[-len(space) :])
        for index, name in enumerate(layout.channels):
            np.testing.assert_array_equal(dataset[name].values.reshape(10, *space), values[:, index])
        np.testing.assert_array_equal(dataset["time"], layout.time[: dataset["time"].size])
        np.testing.assert_array_equal(dataset["y"], layout.coordinates[-2])
        np.testing.assert_array_equal(dataset["heating"], constants[:, 0])
        assert dataset.coords["re"].values.tolist() == [100, 200] and dataset["name"].values[1] == "fast"
        assert (dataset["T"].attrs["units"], dataset["time"].attrs["units"]) == ("K", "s")


def test_netcdf_takes_slabs_points_and_awkward_names(tmp_path):
    values = np.random.default_rng(0).standard_normal((2, 3, 37, 50, 61)).astype("f4")
    layout = Layout("test", "cubes", 2, ["x", "a/b", "a_b"], values.shape[2:], time=np.array([1.0, 2.0]))
    export(store_of(tmp_path / "s", values, layout, shard_bytes=700_000), tmp_path / "a.nc", "netcdf")
    with xarray.open_dataset(tmp_path / "a.nc") as dataset:
        assert [variable.attrs["long_name"] for variable in dataset.values()] == layout.channels
        np.testing.assert_array_equal(dataset.to_dataarray().transpose("time", ...), values)
    export(store_of(tmp_path / "p", values[0, 0, :, 0, :2]), tmp_path / "p.nc", "netcdf")
    with xarray.open_dataset(tmp_path / "p.nc") as dataset:
        np.testing.assert_array_equal(dataset["v"], values[0, 0, :, 0, 1])


@pytest.mark.parametrize("space", [(4, 7, 6), (7, 6)])
def test_vtk_finds_each_value_at_its_own_place_and_time(tmp_path, space):
    values, layout, constants = channel_flow(space)
    assert export(store_of(tmp_path / "s", values, layout, constants), tmp_path / "out", "vtk") == 12
    for run, frame in [(0, 1), (1, 8)]:
        entry = ElementTree.parse(tmp_path / "out" / f"trajectory-{run}.pvd").findall(".//DataSet")[frame % 5]
        reader = vtkXMLRectilinearGridReader()
        reader.SetFileName(str(tmp_path / "out" / entry.get("file")))
        reader.Update()
        grid = reader.GetOutput()
        assert float(entry.get("timestep")) == grid.GetFieldData().GetArray("TimeValue").GetValue(0)
        assert float(entry.get("timestep")) == layout.time[frame]
        found = {name: vtk_to_numpy(grid.GetPointData().GetArray(name)) for name in ("velocity", "T", "heating")}
        for index in np.ndindex(space):
            x, y, *z = (along[i] for along, i in zip(layout.coordinates[::-1], index[::-1], strict=True))
            point, expected = grid.FindPoint((x, y, *(z or [0]))), values[(frame, slice(None), *index)]
            np.testing.assert_array_equal(found["velocity"][point], [*expected[:-1], 0][:3])
            np.testing.assert_array_equal(found["T"][point], expected[-1])
            assert found["heating"][point] == constants[(run, 0, *index)]


def test_npy_keeps_trajectories_with_equal_times_apart(tmp_path):
    values, layout, constants = channel_flow((7, 6))
    export(store_of(tmp_path / "s", values, layout, constants), tmp_path / "out")
    np.testing.assert_array_equal(np.load(tmp_path / "out/trajectory-1/T_2.250.npy"), values[6, 2])
    np.testing.assert_array_equal(np.load(tmp_path / "out/trajectory-1/heating.npy"), constants[1, 0])
    np.testing.assert_array_equal(np.load(tmp_path / "out/coordinates.npz")["y"], layout.coordinates[0])
    tiny = Layout("test", "runs", 3, ["u"], (7, 6), time=1e-12 * np.arange(3))
    assert export(store_of(tmp_path / "tiny", values[2:5, :1], tiny), tmp_path / "ps") == 3


@pytest.mark.parametrize("format", ["npy", "netcdf", "vtk"])
def test_an_export_replaces_nothing(tmp_path, format):
    store = store_of(tmp_path / "s", np.ones((2, 1, 3, 4), "f4"))
    (tmp_path / "mine").write_text("mine")
    for out in (tmp_path / "mine", tmp_path, store.path):
        with pytest.raises(InputError, match="Choose a new"):
            export(store, out, format)
    assert (tmp_path / "mine").read_text() == "mine" and store.read().all()
