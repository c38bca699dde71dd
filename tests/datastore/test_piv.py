"""PIV vector text, as each program writes it."""

import numpy as np
import pytest

import eddyline
from datastore import InputError
from tests.datastore.foreign import PLANE, save_vectors
from tests.support import public

REJECTED = PLANE[:, :1] > 1
MEASURED = np.where(REJECTED, np.nan, PLANE)


def save(path, style, frame, rejected, number):
    y, x = np.mgrid[: frame.shape[1], : frame.shape[2]] * 0.625
    columns = np.stack([x, y, *frame, rejected[0]], -1).astype("f8")
    if style == "pivlab":
        header = f"PIVlab by W.Th. & E.J.S.\nFRAME: {number}, filenames: A: é.tif\n"
        header += "x [m],y [m],u [m/s],v [m/s],vector type [-]"
        rows = [f"{x},{y},{u},{v},{2 if bad else 1}" for x, y, u, v, bad in columns.swapaxes(0, 1).reshape(-1, 5)]
    elif style == "davis":
        header = '#DaVis 8.1.6 2D-vector 32 9 7 "position" "m" "position" "m" "velocity" "m/s"'
        rows = [f"{x}\t{y}\t" + ("0\t-0" if bad else f"{u}\t{v}") for x, y, u, v, bad in columns[::-1].reshape(-1, 5)]
        rows = [row.replace(".", ",") for row in rows]
    elif style == "insight":
        header = 'TITLE="C:\\Meßreihe, 2" VARIABLES="X m", "Y m", "U m/s", "V m/s", "CHC", ZONE I=9, J=7, F=POINT'
        rows = [f"{x}, {y}, {u}, {v}, {-1 if bad else 1}" for x, y, u, v, bad in columns.reshape(-1, 5)]
    elif style == "openpiv":
        header = "# x\ty\tu\tv\tflags\tmask"
        rows = [f"{x}\t{y}\t{u}\t{v}\t{bad}\t0.0" for x, y, u, v, bad in columns.reshape(-1, 5)]
    else:
        header = ""
        rows = [f"{x:8} {y:8} {u} {v} 51.2 {bad:.0f}" for x, y, u, v, bad in columns.reshape(-1, 5)]
    path.write_bytes("\r\n".join([header, *rows]).encode("cp1252"))


@pytest.mark.parametrize("style", ["pivlab", "davis", "insight", "openpiv", "bare"])
def test_rejected_vectors_become_missing(tmp_path, style):
    for number, (frame, rejected) in enumerate(zip(PLANE, REJECTED, strict=True), 7):
        save(tmp_path / f"B{20 - number if style == 'pivlab' else number}.txt", style, frame, rejected, number)
    (tmp_path / "timing.csv").write_text("frame,t\n1,0.1\n2,0.2\n3,0.3\n")
    store = eddyline.convert(tmp_path, tmp_path / "s", dt=0.001)
    np.testing.assert_array_equal(store.read(), MEASURED)
    assert (store.kind, store.dt, store.spacing, store.meta.masked) == ("runs", 0.001, [0.625] * 2, True)
    assert store.meta.channels[0].unit == (None if style in ("openpiv", "bare") else "m/s")


@pytest.mark.parametrize(
    ("name", "frames", "header", "valid"),
    [
        ("insight", 3, 1, lambda table: table[:, 4] > 0),
        ("davis", 2, 1, lambda table: table[:, 2:].any(1)),
        ("pivlab", 3, 3, lambda table: np.isfinite(table[:, 2])),
        ("openpiv/interTest.txt", 1, 1, lambda table: table[:, 4] == 0),
        ("openpiv/exp1_001_b.txt", 1, 0, lambda table: np.isfinite(table[:, 2])),
    ],
)
def test_measured_fields(tmp_path, name, frames, header, valid):
    source = public(f"foreign/piv/{name}")
    store = eddyline.convert(source, tmp_path / "s")
    files = sorted(source.iterdir(), reverse=name == "pivlab") if source.is_dir() else [source]
    assert len(store) == frames
    for path, frame in zip(files, store.read(), strict=True):
        table = np.loadtxt(path.read_text().replace(",", "." if name == "davis" else " ").splitlines()[header:])
        row, column = (np.searchsorted(axis.points, table[:, 1 - i] - 1e-9) for i, axis in enumerate(store.meta.axes))
        expected = np.where(valid(table), np.float32(table[:, 2:4].T), np.nan)
        np.testing.assert_array_equal(frame[:, row, column], expected)
        assert frame[0].size == len(table)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("2.csv has 60 vectors, and its grid has 63", lambda lines: lines[:-3]),
        ("2.csv has no column of numbers", lambda lines: []),
        ("several vectors at x = 8, y = 104", lambda lines: [*lines, lines[1]]),
        ("only the second has x = 9", lambda lines: [*lines[:-1], "9,8,1,1"]),
        ("line 64: '1.2.3' in column u", lambda lines: [*lines[:-1], "136,8,1.2.3,1"]),
        ("line 64: 3 cells", lambda lines: [*lines[:-1], "136,8,1."]),
        ("differ in their velocity's components or units", lambda lines: ["x,y,u [m/s],v [m/s]", *lines[1:]]),
    ],
)
def test_a_damaged_frame_is_named(tmp_path, message, change):
    for number, frame in enumerate(PLANE[:3]):
        save_vectors(tmp_path / f"{number}.csv", frame)
    (tmp_path / "2.csv").write_text("\n".join(change((tmp_path / "2.csv").read_text().splitlines())))
    with pytest.raises(InputError, match=message):
        eddyline.convert(tmp_path, tmp_path / "s")


def test_vectors_that_are_left_out_can_be_masked(tmp_path):
    for number, frame in enumerate(MEASURED):
        save_vectors(path := tmp_path / f"{number}.dat", frame, "x y u v", "{x} {y} {u} {v}")
        path.write_text("\n".join(line for line in path.read_text().splitlines() if "nan" not in line))
    np.testing.assert_array_equal(eddyline.convert(tmp_path, tmp_path / "s", missing="mask").read(), MEASURED)


def test_one_csv_file_is_a_point_set(tmp_path):
    save_vectors(tmp_path / "a.csv", PLANE[0])
    assert eddyline.convert(tmp_path / "a.csv", tmp_path / "s").shape == (63, 4)


def test_thousands_that_read_as_fractions_make_no_grid(tmp_path):
    rows = [f"{x}\t{y}\t0.5\t0.25\n" for y in (8, 16) for x in ("8", "608", "1.208", "1.808")]
    (tmp_path / "a.txt").write_text("".join(["x\ty\tu\tv\n", *rows]))
    with pytest.raises(InputError, match=r"x runs 8, 608, 1.208"):
        eddyline.convert(tmp_path, tmp_path / "s")
