"""Random sources of odd sizes in each format. Each writer returns a function that reads its files plainly."""

import h5py
import numpy as np
import torch
from PIL import Image

from tests.support import save_cubes

RANDOM = np.random.default_rng(0)
CUBE = (61, 67, 71)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def cubes(folder, scale):
    save_cubes(folder, noise(7 * scale, 4, *CUBE))
    return lambda: np.array([[np.load(u.with_name(c + u.name[1:])) for c in "uvwp"] for u in folder.glob("u_*")])


def jhtdb(folder, scale):
    names = [(f"Velocity_{frame + 1:04}", f"Pressure_{frame + 1:04}") for frame in range(7 * scale)]
    with h5py.File(folder / "cutout.h5", "w") as file:
        file.attrs["dataset"] = "isotropic1024coarse"
        for velocity, pressure in names:
            file[velocity], file[pressure] = noise(*CUBE, 3), noise(*CUBE, 1)

    def read():
        with h5py.File(folder / "cutout.h5") as file:
            return np.array([np.concatenate([np.moveaxis(file[name][:], -1, 0) for name in pair]) for pair in names])

    return read


def realpde(folder, scale):
    for run in range(2 * scale):
        with h5py.File(folder / f"{1000 + run}_10.h5", "w") as file:
            file["u"], file["v"], file["t"] = *noise(2, 217, 63, 127), 0.02 * np.arange(217)

    def read(path):
        with h5py.File(path) as file:
            return np.stack([file["u"][:], file["v"][:]], 1)

    return lambda: np.concatenate([read(path) for path in folder.iterdir()])


def cifar(folder, scale):
    for batch in range(1, 6):
        RANDOM.integers(10, size=(1001 * scale, 3073), dtype="u1").tofile(folder / f"data_batch_{batch}.bin")
    return lambda: np.concatenate(
        [np.fromfile(path, "u1").reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32) for path in folder.iterdir()]
    )


def pictures(folder, scale):
    for index, pixels in enumerate(RANDOM.integers(256, size=(1003 * scale, 31, 33, 3), dtype="u1")):
        (folder / "train" / str(index % 7)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "train" / str(index % 7) / f"{index}.png")
    return lambda: np.array([np.asarray(Image.open(path)).transpose(2, 0, 1) for path in folder.rglob("*.png")])


def snapshots(folder, scale):
    keys = ("snapshot", "terminal_tangent_phys")
    torch.save({key: torch.from_numpy(noise(901 * scale, 63, 65)) for key in keys}, folder / "flow.pt")
    return lambda: torch.stack(list(torch.load(folder / "flow.pt").values()), 1).numpy()


def table(folder, scale):
    np.savetxt(folder / "points.csv", noise(50_001 * scale, 3), "%.6g", ",", header="x,y,z", comments="")
    return lambda: np.loadtxt(folder / "points.csv", np.float32, delimiter=",", skiprows=1)


FORMATS = (cubes, jhtdb, realpde, cifar, pictures, snapshots, table)
