"""Sources that could be read in a way that looks fine and is wrong."""

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import eddyline
from datastore import InputError
from tests.datastore.foreign import FLOW, PLANE, T, X, Y

TYX = ("time", "y", "x")
HOURS = np.datetime64("2024-03-01T00", "ns") + np.arange(6) * np.timedelta64(1, "h")


def plane(time=T, **variables):
    fields = {"u": (TYX, PLANE[:, 0]), "v": (TYX, PLANE[:, 1])}
    return xr.Dataset(fields | variables, {"time": time, "y": Y, "x": X})


def convert_files(folder, *datasets):
    for name, dataset in zip("ab", datasets, strict=True):
        dataset.to_netcdf(folder / f"{name}.nc")
    return eddyline.convert(folder, folder / "s")


def test_insight_columns_in_another_order(tmp_path):
    header = 'TITLE="a" VARIABLES="V m/s", "U m/s", "CHC", "Y mm", "X mm", ZONE I=9, J=7, F=POINT'
    rows = [f"{PLANE[0, 1, y, x]}, {PLANE[0, 0, y, x]}, 1, {y}, {x}" for y, x in np.ndindex(7, 9)]
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    np.testing.assert_array_equal(eddyline.convert(tmp_path, tmp_path / "s").read(), PLANE[:1])


def test_a_new_spacing_keeps_the_direction_of_a_falling_axis(tmp_path):
    store = eddyline.convert(plane().assign_coords(y=60.0 - np.arange(7)), tmp_path / "s", spacing=25, stride=2)
    assert [set(np.diff(axis.points)) for axis in store.meta.axes] == [{-50}, {50}]


def test_names_follow_the_components_of_one_array(tmp_path):
    vertical = xr.DataArray(FLOW[:, :3, :, 0], dims=("time", "component", "z", "x"), name="velocity")
    store = eddyline.convert(vertical, tmp_path / "s", names="u,v,w")
    np.testing.assert_array_equal(store.read(), vertical)
    assert store.meta.groups("vector") == {"velocity": {"x": 0, "y": 2, "z": 1}}


def test_names_never_swap_variables(tmp_path):
    data = plane(p=(TYX, FLOW[:, 3, 0]))[["p", "u", "v"]]
    with pytest.raises(InputError, match="in the order u, v, p"):
        eddyline.convert(data, tmp_path / "s", names="pressure,U,V")
    assert eddyline.convert(data, tmp_path / "s", names="U,V,pressure").channels == ["U", "V", "pressure"]


def test_a_given_step_bridges_no_gap(tmp_path):
    store = eddyline.convert(plane(time=[5, 6, 7, 50, 51, 52]), tmp_path / "a", dt=0.1)
    assert (store.trajectories, store.dt) == ([range(3), range(3, 6)], 0.1)
    with pytest.raises(InputError, match="frames are missing"):
        eddyline.convert(plane(time=[0, 1, 2, 4, 5, 6]), tmp_path / "b", dt=0.1)
    assert eddyline.convert(plane(time=np.zeros(6)), tmp_path / "c", dt=0.1).trajectories == [range(6)]


def test_a_given_step_leaves_the_first_date_alone(tmp_path):
    store = eddyline.convert(plane(HOURS + np.repeat([0, 1], 3) * np.timedelta64(1, "D")), tmp_path / "s", dt=1)
    assert store.meta.parameters["time_origin"].startswith("2024-03-01T00:00")


def test_variables_an_hour_apart_are_not_paired(tmp_path):
    with pytest.raises(InputError, match="different frames"):
        convert_files(tmp_path, plane(HOURS)[["u"]], plane(HOURS + np.timedelta64(1, "h"))[["v"]])


def test_a_variable_with_fewer_frames_is_refused(tmp_path):
    with pytest.raises(InputError, match="4 frames"):
        eddyline.convert(plane(p=(("step", "y", "x"), FLOW[:4, 3, 0])), tmp_path / "s")


def test_a_constant_field_must_be_the_same_in_all_files_of_a_run(tmp_path):
    solid = (("y", "x"), np.where(PLANE[0, 0] > 1, np.nan, PLANE[0, 0]))
    assert len(convert_files(tmp_path, plane(solid=solid), plane(T + 1.5, solid=solid)).trajectories) == 1
    (tmp_path / "moved").mkdir()
    with pytest.raises(InputError, match="differ in solid"):
        convert_files(tmp_path / "moved", plane(solid=solid), plane(T + 1.5, solid=(("y", "x"), PLANE[1, 0])))


@pytest.mark.parametrize(("name", "units"), [("u", ("m/s", "cm/s")), ("time", ("s", "ms")), ("x", ("m", "mm"))])
def test_files_in_different_units_are_refused(tmp_path, name, units):
    datasets = [plane(), plane()]
    for dataset, unit in zip(datasets, units, strict=True):
        dataset[name].attrs["units"] = unit
    with pytest.raises(InputError, match=f"in {units[0]}.* in {units[1]}"):
        convert_files(tmp_path, *datasets)


def test_numbers_in_the_names_of_time_series_are_no_frames(tmp_path):
    plane().rename(u="u850", v="u500").to_netcdf(tmp_path / "a.nc")
    store = eddyline.convert(tmp_path, tmp_path / "s")
    assert store.channels == ["u850", "u500"]
    np.testing.assert_array_equal(store.read(), PLANE)


@pytest.mark.parametrize("key", ["iter", "timestep", "cycle"])
def test_a_counter_in_a_name_is_no_parameter(tmp_path, key):
    for number, frame in enumerate(PLANE):
        np.save(tmp_path / f"flow_{key}={50 * number}.npy", frame)
    store = eddyline.convert(tmp_path, tmp_path / "s", dims="c,y,x")
    assert store.trajectories == [range(6)]
    np.testing.assert_array_equal(store.read(), PLANE)


def test_a_falling_number_in_the_names_does_not_reverse_time(tmp_path):
    for number, frame in enumerate(PLANE):
        np.save(tmp_path / f"flow_{number}_energy0.{9 - number}.npy", frame)
    np.testing.assert_array_equal(eddyline.convert(tmp_path, tmp_path / "s", dims="c,y,x").read(), PLANE)


def test_a_field_outside_the_groups_of_frames_is_reported(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({f"step_{number}/u": frame for number, frame in enumerate(PLANE[:, 0])} | {"solid": PLANE[0, 1]})
    notes = eddyline.convert(tmp_path, tmp_path / "s", dims="y,x").meta.provenance.notes
    assert any(note.startswith("Left out solid") for note in notes)


@pytest.mark.parametrize(
    ("message", "second"),
    [
        ("b.nc: u is empty", plane(HOURS).isel(time=slice(0))),
        ("span different axes", plane(HOURS).rename(y="z")),
        ("time does not rise", plane(np.where(np.arange(6) == 2, np.datetime64("NaT"), HOURS))),
    ],
)
def test_a_file_that_does_not_fit_is_named(tmp_path, message, second):
    with pytest.raises(InputError, match=message):
        convert_files(tmp_path, plane(HOURS), second)


def test_zeros_in_a_zarr_2_array_are_values(tmp_path):
    values = np.where(np.arange(9) == 0, 0, PLANE[:, 0])
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("p", data=values, fill_value=0, attributes={"_ARRAY_DIMENSIONS": TYX})
    np.testing.assert_array_equal(eddyline.convert(tmp_path / "a.zarr", tmp_path / "s").read()[:, 0], values)


def test_an_axis_that_the_data_lacks_cannot_be_periodic(tmp_path):
    with pytest.raises(InputError, match="lacks"):
        eddyline.convert(plane(), tmp_path / "s", periodic="xz")
