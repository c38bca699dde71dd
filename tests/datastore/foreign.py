"""One flow on a grid of three different sides, written as other people's tools write it.

Each writer fills a folder, and gives the options that its format needs and the values that the store must have.
"""

from dataclasses import dataclass, field

import h5py
import hdf5plugin
import numpy as np
import scipy.io
import xarray as xr
import zarr
from PIL import Image

#: (frame, u v w p, z, y, x)
FLOW = np.random.default_rng(0).standard_normal((6, 4, 5, 7, 9), np.float32)
#: (frame, u v, y, x)
PLANE = FLOW[:, :2, 0]
T, Z, Y, X = 0.25 * np.arange(6), 0.1 * np.arange(5), np.linspace(0, 1, 7) ** 2, 0.5 * np.arange(9)
UVWP = list("uvwp")


@dataclass
class Written:
    values: np.ndarray
    channels: list[str]
    options: dict = field(default_factory=dict)

    @property
    def arguments(self):
        listed = {key: value if isinstance(value, list) else [value] for key, value in self.options.items()}
        return [word for key, values in listed.items() for value in values for word in (f"--{key}", str(value))]


def dataset(flow=FLOW, time=T):
    variables = {name: (("time", "z", "y", "x"), flow[:, c]) for c, name in enumerate(UVWP)}
    return xr.Dataset(variables, {"time": time, "z": Z, "y": Y, "x": X}).transpose("time", "x", "z", "y")


def save_mat73(path, **arrays):
    """MATLAB stores its column-major arrays in HDF5 with their axes reversed, after a header of its own."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for index, (name, values) in enumerate(arrays.items()):
            file.create_dataset(name, data=np.atleast_2d(values).T, compression="gzip" if index % 2 else None)
            file[name].attrs["MATLAB_class"] = np.bytes_("single")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_well(path, flow=FLOW, re=(100.0, 200.0), walls="y"):
    """Two trajectories with a scalar, a vector, a tensor and a constant field that varies only along y."""
    runs = flow.reshape(2, -1, *flow.shape[1:]).transpose(0, 1, 5, 4, 3, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:

        def add(group, name, values, sample=False, time=False, dims=(True, True, True)):
            file[f"{group}/{name}"] = values
            file[f"{group}/{name}"].attrs.update(sample_varying=sample, time_varying=time, dim_varying=dims)
            file[group].attrs["field_names"] = [*file[group].attrs.get("field_names", []), name]

        file.attrs.update(dataset_name="flow", grid_type="cartesian", n_spatial_dims=3, n_trajectories=2)
        file.attrs["simulation_parameters"] = ["Re"]
        for name, points in (("time", T[:3]), ("x", X), ("y", Y), ("z", Z)):
            add("dimensions", name, points)
        file["dimensions"].attrs["spatial_dims"] = ["x", "y", "z"]
        for axis, points in zip("xyz", (X, Y, Z), strict=True):
            group = file.create_group(f"boundary_conditions/{axis}")
            group.attrs.update(associated_dims=[axis], bc_type="WALL" if axis in walls else "periodic")
            group["mask"] = np.isin(points, points[[0, -1]])
        add("scalars", "Re", np.array(re), sample=True)
        add("t0_fields", "pressure", runs[..., 3], sample=True, time=True)
        add("t0_fields", "heating", np.float32(Y).reshape(1, -1, 1), dims=(False, True, False))
        add("t1_fields", "velocity", runs[..., :3], sample=True, time=True)
        add("t2_fields", "stress", runs[..., :3, None] * 2 + runs[..., None, :3], sample=True, time=True)


def save_vectors(path, frame, header="x,y,u,v", row="{x},{y},{u},{v}"):
    """Rows from the top down, as cameras count them."""
    points = [(j, i) for j in reversed(range(frame.shape[1])) for i in range(frame.shape[2])]
    rows = [row.format(x=16 * i + 8, y=16 * j + 8, u=frame[0, j, i], v=frame[1, j, i]) for j, i in points]
    path.write_text("\n".join([header, *rows]).lstrip() + "\n")


def hdf5(folder):
    with h5py.File(folder / "flow.h5", "w") as file:
        file["velocity"] = FLOW[:, :3].transpose(0, 4, 3, 2, 1)
        file.create_dataset("pressure", data=FLOW[:, 3].transpose(0, 3, 2, 1), chunks=(4, 2, 7, 3), **hdf5plugin.Zstd())
    return Written(FLOW, UVWP, {"dims": "t,x,y,z,c", "var": ["velocity=u,v,w", "pressure=p"]})


def hdf5_group_per_frame(folder):
    with h5py.File(folder / "flow.h5", "w") as file:
        for number, frame in enumerate(FLOW):
            file[f"step_{5 * number}/fields"] = frame.astype(">f8")
    return Written(FLOW, UVWP, {"dims": "c,z,y,x", "names": "u,v,w,p"})


def netcdf4(folder):
    dataset().to_netcdf(folder / "flow.nc", engine="h5netcdf", encoding={"v": {"zlib": True}})
    return Written(FLOW, UVWP)


def netcdf3_per_variable(folder):
    for name in UVWP:
        dataset()[[name]].to_netcdf(folder / f"{name}.nc", engine="scipy", unlimited_dims=["time"])
    return Written(FLOW, UVWP)


def netcdf_per_frame(folder):
    """Each file counts its time from its own date, and the names do not sort by time."""
    dates = np.datetime64("2024-02-28") + np.arange(6) * np.timedelta64(12, "h")
    for frame, name in enumerate("fbdace"):
        dataset(time=dates).isel(time=frame).to_netcdf(folder / f"{name}.nc", engine="h5netcdf")
    return Written(FLOW, UVWP)


def zarr2(folder):
    dataset().to_zarr(folder / "flow.zarr", zarr_format=2)
    return Written(FLOW, UVWP)


def zarr3(folder):
    dataset().to_zarr(folder / "flow.zarr", zarr_format=3, consolidated=False)
    return Written(FLOW, UVWP)


def zarr_array(folder):
    zarr.create_array(folder / "flow.zarr", data=FLOW, chunks=(2, 1, 3, 7, 4))
    return Written(FLOW, UVWP, {"dims": "t,c,z,y,x", "names": "u,v,w,p"})


def npy(folder):
    np.save(folder / "flow.npy", np.asfortranarray(FLOW.transpose(3, 0, 4, 1, 2)))
    return Written(FLOW, UVWP, {"dims": "y,t,x,c,z", "names": "u,v,w,p"})


def npy_per_frame(folder):
    for number, frame in enumerate(FLOW):
        for name, values in zip(("ux", "uy", "uz", "T"), frame, strict=True):
            np.save(folder / f"{name}_{9.96 + 0.02 * number:.3f}.npy", values.T)
    return Written(FLOW, ["ux", "uy", "uz", "T"], {"dims": "x,y,z"})


def npz_per_run(folder):
    for re, save, run in zip((90, 100), (np.savez, np.savez_compressed), np.split(FLOW, 2), strict=True):
        (folder / f"Re{re}").mkdir()
        save(folder / f"Re{re}" / "flow.npz", t=T[:3], y=Y, **dict(zip(UVWP, run.swapaxes(0, 1), strict=True)))
    return Written(FLOW, UVWP, {"dims": "t,z,y,x"})


def mat(folder):
    vorticity = FLOW[:, 0, 0].reshape(2, 3, 7, 9).transpose(0, 3, 2, 1)
    scipy.io.savemat(folder / "ns.mat", {"u": vorticity, "t": T[:3], "note": "text"}, do_compression=True)
    return Written(FLOW[:, :1, 0], ["vorticity"], {"dims": "n,x,y,t", "var": "u=vorticity"})


def mat73(folder):
    save_mat73(folder / "flow.mat", **{name: FLOW[:, c].T for c, name in enumerate(UVWP)}, t=T)
    return Written(FLOW, UVWP, {"dims": "x,y,z,t"})


def well(folder):
    save_well(folder / "flow.hdf5")
    stress = (FLOW[:, :3, None] * 2 + FLOW[:, None, :3]).reshape(6, 9, 5, 7, 9)
    names = ["pressure", *(f"velocity_{a}" for a in "xyz"), *(f"stress_{a}{b}" for a in "xyz" for b in "xyz")]
    return Written(np.concatenate([FLOW[:, [3, 0, 1, 2]], stress], 1), names)


def pdebench(folder):
    runs = FLOW.reshape(2, 3, 4, 5, 7, 9).transpose(2, 0, 1, 5, 4, 3)
    with h5py.File(folder / "3D_CFD_Rand_M0.1_periodic_Train.hdf5", "w") as file:
        file["Vx"], file["Vy"], file["Vz"], file["density"] = runs
        file["x-coordinate"], file["y-coordinate"], file["z-coordinate"], file["t-coordinate"] = X, Y, Z, T[:4]
        file.attrs["eta"] = 0.01
    return Written(FLOW, ["Vx", "Vy", "Vz", "density"])


def fluidsim(folder):
    for time, frame in zip(T + np.array([0, 0.008, 0.002, 0.01, 0.004, 0]), FLOW, strict=True):
        with h5py.File(folder / f"state_phys_t{time:07.3f}.h5", "w") as file:
            file.attrs["axes"] = np.array([b"z", b"y", b"x"])
            file["state_phys/vx"], file["state_phys/vy"], file["state_phys/vz"], file["state_phys/b"] = frame
            file["state_phys"].attrs.update(time=time, it=round(time * 500))
            file.create_group("info_simul/params/oper").attrs.update(Lx=4.5, Ly=7.0, Lz=0.5)
            file["info_simul/params"].attrs["nu_2"] = 0.001
    return Written(FLOW, ["vx", "vy", "vz", "b"])


def channelflow(folder):
    names = [f"Velocity_{axis}" for axis in "XYZ"]
    for number, frame in enumerate(FLOW):
        variables = {name: (("Z", "Y", "X"), values) for name, values in zip(names, frame, strict=False)}
        attrs = {"channelflow_version": "2.0.2", "time": "2017-06-07 02:37:59", "Nx": 9}
        coordinates = {"Z": Z, "Y": np.cos(np.linspace(0, np.pi, 7)), "X": X}
        xr.Dataset(variables, coordinates, attrs).to_netcdf(folder / f"u{5 * number}.nc", engine="h5netcdf")
    return Written(FLOW[:, :3], names)


def _jhtdb(folder, name, fields):
    with h5py.File(folder / "cutout.h5", "w") as file:
        file.attrs["dataset"] = name
        if name == "channel":
            file["zcoor"], file["ycoor"], file["xcoor"] = Z, Y, X
        for quantity, values in fields.items():
            for number, frame in enumerate(values, 1):
                file[f"{quantity}_{number:04}"] = np.moveaxis(frame, 0, -1)


def jhtdb_channel(folder):
    _jhtdb(folder, "channel", {"Velocity": FLOW[:, :3], "Pressure": FLOW[:, 3:]})
    return Written(FLOW, UVWP)


def jhtdb_magnetic(folder):
    _jhtdb(folder, "mhd1024", {"velocity": FLOW[:, :3], "magneticfield": FLOW[:, 1:]})
    return Written(FLOW[:, [0, 1, 2, 1, 2, 3]], ["u", "v", "w", "bx", "by", "bz"])


def piv(folder):
    measured = np.where(PLANE[:, :1] > 1, np.nan, PLANE)
    for number, frame in enumerate(measured, 8):
        save_vectors(folder / f"frame{number}.txt", frame)
    return Written(measured, ["u", "v"])


def pictures(folder):
    pixels = (FLOW[:, :3, 0] * 40 + 128).clip(0, 255).astype("u1")
    for number, picture in enumerate(pixels, 8):
        Image.fromarray(picture.transpose(1, 2, 0)).save(folder / f"{number}.{'png' if number % 2 else 'tif'}")
    return Written(pixels, list("rgb"))


WRITERS = [
    *(hdf5, hdf5_group_per_frame, netcdf4, netcdf3_per_variable, netcdf_per_frame, zarr2, zarr3, zarr_array),
    *(npy, npy_per_frame, npz_per_run, mat, mat73, well, pdebench, fluidsim, channelflow),
    *(jhtdb_channel, jhtdb_magnetic, piv, pictures),
]
