import io
import math
import tarfile

import h5py
import numpy as np
import pytest

from datastore import InputError
from tests.commands import run_json
from tests.support import convert, public, solenoidal

CELL = 2 * math.pi / 1024
FIELDS = solenoidal(4, (8, 10, 12), spacing=[CELL] * 3)


def cutout(path, spelling, frames=range(4), variables="up", step=1, dataset="isotropic1024coarse", fields=FIELDS):
    with h5py.File(path, "w") as file:
        for frame, variable in ((f, v) for f in frames for v in variables):
            long = {"u": "Velocity", "p": "Pressure"}[variable]
            name = {"old": f"{variable}{frame * 10:05}", "web": f"{long}_{frame + 1:04}"}
            values = fields[frame, :3] if variable == "u" else fields[frame, 3:]
            file[name.get(spelling, name["web"].lower())] = np.moveaxis(values, 0, -1)
        if spelling == "old":
            file["_dataset"], file["_start"], file["_size"] = [4], [0, 0, 0, 0], [len(frames), *fields.shape[:1:-1]]
            return path
        file.attrs["dataset"] = np.bytes_(dataset) if spelling == "web" else dataset
        for axis, n in zip("zyx", fields.shape[2:], strict=True):
            file[f"{axis}coor"] = (np.arange(n) * step * CELL).astype("f4")
            for key, value in (("start", 1), ("step", step), ("end", 1 + (n - 1) * step)):
                file.attrs[f"{axis}_{key}"] = value if spelling == "web" else [value]
        if spelling == "giverny":
            file["values"] = np.arange(3)
    return path


@pytest.mark.parametrize("spelling", ["old", "web", "giverny"])
def test_each_jhtdb_spelling_over_several_files(tmp_path, spelling, monkeypatch):
    monkeypatch.setattr("datastore.convert.readers.variable.PIECE_BYTES", 2 * FIELDS[0, :3, 0].nbytes)
    files = [
        cutout(tmp_path / "isotropic1024coarse (1).h5", spelling, range(2, 4), "u"),
        cutout(tmp_path / "download", spelling, range(3), "u"),
        cutout(tmp_path / "P.H5", spelling, variables="p"),
    ]
    store = convert(files, tmp_path / "s")
    np.testing.assert_array_equal(store.read(), FIELDS)
    np.testing.assert_allclose(store.per_frame("time"), 0.002 * np.arange(4))
    np.testing.assert_allclose(store.spacing, CELL)
    assert store.dt == 0.002 and not any(store.periodic)
    cut = convert(files[:2], tmp_path / "t", crop="1:,:,3:9", stride=[2])
    np.testing.assert_array_equal(cut.read(), FIELDS[:, :3, 1::2, ::2, 3:9:2])
    assert cut.channels == ["u", "v", "w"]


def test_a_strided_whole_box_is_periodic(tmp_path):
    store = convert(cutout(tmp_path / "a.h5", "web", step=128), tmp_path / "s")
    assert store.periodic == [True, False, False]
    np.testing.assert_allclose(store.spacing, 128 * CELL)


def test_the_real_jhtdb_cutout(tmp_path):
    path = public("jhtdb/isotropic1024coarse.h5")
    store = convert(path, tmp_path / "s")
    with h5py.File(path) as file:
        expected = np.concatenate([file["u01000"], file["p01000"]], -1)
    np.testing.assert_array_equal(store.read()[0], np.moveaxis(expected, -1, 0))
    assert store.per_frame("time").tolist() == [0.2] and store.space == (1, 10, 10)
    assert run_json("data", "plot", store.path, "--out", tmp_path / "a.png")["plot"]


def test_jhtdb_refusals(tmp_path):
    def fails(message, *files, **options):
        with pytest.raises(InputError, match=message):
            convert(list(files), tmp_path / "s", **options)
        assert not (tmp_path / "s" / "zarr.json").exists()

    other = cutout(tmp_path / "mixing.h5", "web", dataset="mixing")
    fails("--dt", other)
    assert convert(other, tmp_path / "ok", dt=0.0025).dt == 0.0025
    with h5py.File(other, "a") as file:
        file["ycoor"][3] = 0
    fails("ycoor must hold 10 rising", other, dt=1)
    velocity = cutout(tmp_path / "u.h5", "web", variables="u")
    fails("pressure at t = 0.006", velocity, cutout(tmp_path / "p.h5", "web", range(3), "p"))
    fails("different regions", velocity, cutout(tmp_path / "p.h5", "web", variables="p", step=2))
    fails("different values", velocity, cutout(tmp_path / "again.h5", "web", fields=FIELDS + 1))
    (tmp_path / "cut.h5").write_bytes(velocity.read_bytes()[:5000])
    fails("truncated", tmp_path / "cut.h5")
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("Velocity_0001", (10**5, 10**5, 10**5, 3), "f4", chunks=(8, 8, 8, 3))
    fails("claims the shape", tmp_path / "huge.h5")
    fails("-999.9", cutout(tmp_path / "gap.h5", "web", fields=np.where(FIELDS > 2, np.float32(-999.9), FIELDS)))


def run_file(path, velocity, pressure=False, nudge=0.0):
    with h5py.File(path, "w") as file:
        file["u"], file["v"] = velocity[:, 0], velocity[:, 1]
        if pressure:
            file["p"] = velocity[:, 0]
        y, x = np.mgrid[: velocity.shape[2], : velocity.shape[3]] * 0.0017 + nudge
        file["x"], file["y"], file["t"] = x, y, np.arange(len(velocity)) * 0.02
        file["re"], file["aoa"] = int(path.stem.split("_")[0]) + 13.5, float(path.stem.split("_")[1])


@pytest.mark.parametrize("packed", [False, True])
def test_realpde_runs(tmp_path, packed):
    random, source = np.random.default_rng(0), tmp_path / "train_real"
    source.mkdir()
    runs = {name: random.standard_normal((n, 2, 8, 16)) for name, n in (("6300_0", 9), ("6300_15", 7), ("12675_5", 12))}
    runs["6300_15"][:, :, 3] = 0
    for index, (name, velocity) in enumerate([*runs.items(), ("7575_0", runs["6300_0"])]):
        run_file(source / f"{name}.h5", velocity, nudge=1e-7 * index)
    if packed:
        with tarfile.open(tmp_path / "train_real.tar.gz", "w:gz") as archive:
            archive.add(source, "./train_real")
        source = tmp_path / "train_real.tar.gz"
    store = convert(source, tmp_path / "s")
    np.testing.assert_array_equal(store.read(), np.concatenate(list(runs.values())).astype("f4"))
    assert [(t.parameters["re"], t.parameters["aoa"]) for t in store.meta.trajectories] == [
        (6300, 0),
        (6300, 15),
        (12675, 5),
    ]
    assert "7575_0.h5: it repeats the measurements of 6300_0.h5" in store.meta.provenance.notes[0]
    assert store.dt == 0.02 and not (store.path / ".work").exists()
    split = run_json("data", "split", store.path, "--val", "re=12675", "--test", "aoa=15")
    assert split["splits"] == {"train": 9, "val": 12, "test": 7}
    thinned = convert(source, tmp_path / "t", stride=[2], frames="1::3")
    np.testing.assert_array_equal(
        thinned.read(), np.concatenate([v[1::3, :, ::2, ::2] for v in runs.values()]).astype("f4")
    )


def test_the_measured_jet_as_a_run(tmp_path):
    jet = np.load(public("piv_jet/jet.npz"))
    velocity = np.moveaxis(jet["mean"] + np.tensordot(jet["coef"], jet["modes"].astype("f4"), 1), -1, 1)
    with h5py.File(tmp_path / "jet.h5", "w") as file:
        file["u"], file["v"], file["x"], file["y"] = velocity[:, 0], velocity[:, 1], jet["x_mm"], jet["y_mm"]
    np.testing.assert_array_equal(convert(tmp_path / "jet.h5", tmp_path / "s", dt=1 / 2000).read(), velocity)


def test_runs_with_and_without_pressure(tmp_path):
    velocity = np.random.default_rng(0).standard_normal((5, 2, 8, 16))
    run_file(tmp_path / "100_0.h5", velocity, pressure=True)
    run_file(tmp_path / "200_0.h5", velocity + 1)
    with pytest.raises(InputError, match=r"200_0.h5 has no p"):
        convert(tmp_path, tmp_path / "s")
    assert convert(tmp_path, tmp_path / "s", channels=["u", "v"]).shape == (10, 2, 8, 16)


@pytest.mark.parametrize("name", ["../../../../escaped.h5", "ABSOLUTE", "link"])
def test_an_archive_never_writes_outside_its_folder(tmp_path, name):
    member = tarfile.TarInfo(str(tmp_path / "escaped.h5") if name == "ABSOLUTE" else name)
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
        archive.addfile(tarfile.TarInfo("link/escaped.h5"), io.BytesIO())
    with pytest.raises(InputError, match=r"outside the archive|is a link"):
        convert(tmp_path / "a.tar.gz", tmp_path / "s")
    assert [path.name for path in tmp_path.rglob("*")] == ["a.tar.gz"]


def test_a_truncated_or_absurd_archive(tmp_path):
    run_file(tmp_path / "100_0.h5", np.random.default_rng(0).standard_normal((50, 2, 8, 16)))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "100_0.h5", "100_0.h5")
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "a.tar.gz").read_bytes()[:-6])
    with pytest.raises(InputError, match="truncated or damaged"):
        convert(tmp_path / "cut.tar.gz", tmp_path / "s")
    member = tarfile.TarInfo("big.h5")
    member.size = 10**17
    (tmp_path / "big.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(InputError, match="claims"):
        convert(tmp_path / "big.tar", tmp_path / "s")
