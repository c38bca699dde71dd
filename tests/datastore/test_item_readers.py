import csv
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datastore import InputError
from datastore.convert.readers.cifar import CLASSES
from datastore.plot import draw
from tests.support import convert, public, real_cifar


def python2_pickle(pixels, labels):
    """The opcodes that Python 2 wrote, with the array's bytes as a plain string."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + b"M%bM\x00\x0c\x86" % len(pixels).to_bytes(2, "little")
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + b"T%b%btb" % (pixels.nbytes.to_bytes(4, "little"), pixels.tobytes())
    )
    return b"\x80\x02}(U\x04data%bU\x06labels](%beu." % (array, b"".join(b"K%c" % label for label in labels.tolist()))


@pytest.mark.parametrize("form", ["python2", "python3", "binary", "archive", "folders"])
def test_the_real_cifar_images_in_each_form(tmp_path, form):
    images, labels = real_cifar()
    source = tmp_path / "cifar-10-batches"
    source.mkdir()
    names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    for name, rows in zip(names, np.split(np.arange(4000), [700, 1400, 2100, 2800, 3500]), strict=True):
        pixels = images[rows].reshape(len(rows), -1)
        if form == "binary":
            np.column_stack([labels[rows].astype("u1"), pixels]).tofile(source / f"{name}.bin")
        elif form == "python3":
            (source / name).write_bytes(pickle.dumps({b"data": pixels, b"labels": labels[rows].tolist()}))
        elif form != "folders":
            (source / name).write_bytes(python2_pickle(pixels, labels[rows]))
        for row in rows if form == "folders" else ():
            path = (
                source
                / ("test" if row >= 3500 else "train")
                / CLASSES[labels[row]]
                / f"{row}.{'PNG' if row % 2 else 'png'}"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[row].transpose(1, 2, 0)).save(path, compress_level=0)
    if form == "archive":
        with tarfile.open(tmp_path / "download", "w:gz", compresslevel=1) as archive:
            archive.add(source, source.name)
        source = tmp_path / "download"
    store = convert(source, tmp_path / "s")
    np.testing.assert_array_equal(store.read(), images)
    np.testing.assert_array_equal(store.per_frame("label"), labels)
    assert store.read(0, 1)[0, :, 0, 0].tolist() == [59, 62, 63] and store.meta.classes == CLASSES
    assert (store.split("train"), store.split("test")) == ([range(3500)], [range(3500, 4000)])
    assert draw(store).axes[0].images[0].get_array().shape == (256, 256, 3)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap(tmp_path / "ran")}))
    torch.save({"snapshot": Trap(tmp_path / "ran")}, tmp_path / "a.pt")
    for name in ("data_batch_1", "a.pt"):
        with pytest.raises(InputError, match="mkdir"):
            convert(tmp_path / name, tmp_path / "s")
    assert not (tmp_path / "ran").exists()


def test_damaged_cifar_batches(tmp_path):
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073 * 2 - 1))
    with pytest.raises(InputError, match="truncated"):
        convert(tmp_path, tmp_path / "s")
    (tmp_path / "data_batch_3.bin").write_bytes(bytes(3073))
    with pytest.raises(InputError, match="data_batch_2 is missing"):
        convert(tmp_path, tmp_path / "s")


@pytest.mark.parametrize("shape", [(9, 8, 12), (9, 1, 8, 12)])
def test_snapshots(tmp_path, shape):
    pair = torch.randn(2, *shape, dtype=torch.float64)
    torch.save({"snapshot": pair[0], "terminal_tangent_phys": pair[1], "dt": 0.1}, tmp_path / "ns.PT")
    store = convert(tmp_path / "ns.PT", tmp_path / "s")
    np.testing.assert_array_equal(store.read(), pair.float().view(2, 9, 8, 12).transpose(0, 1))
    assert store.roles == ["scalar", "tangent"] and len(draw(store).axes) == 5
    huge = torch.zeros(1).expand(10**9, 64, 64)
    torch.save({"snapshot": huge, "terminal_tangent_phys": huge}, tmp_path / "huge.pt")
    with pytest.raises(InputError, match="claims the shape"):
        convert(tmp_path / "huge.pt", tmp_path / "t")


def test_the_real_datasaurus(tmp_path):
    path = public("datasaurus/DatasaurusDozen-Long.tsv")
    with pytest.raises(InputError, match=r"dino, away.*--dataset"):
        convert(path, tmp_path / "s")
    store = convert(path, tmp_path / "s", dataset="dino")
    rows = [row[1:] for row in csv.reader(path.read_text().splitlines(), delimiter="\t") if row[0] == "dino"]
    np.testing.assert_array_equal(store.read(), np.array(rows, float).astype("f4"))
    assert store.shape == (142, 2) and len(draw(store).axes[0].collections[0].get_offsets()) == 142


@given(
    st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 2), min_size=1, max_size=8),
    st.sampled_from([(",", "."), ("\t", "."), (";", "."), (";", ","), ("\t", ","), (" ", "."), (", ", ".")]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["", "Measured points\n", "Run of 2024 (final)\n\n"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_tables_as_people_save_them(tmp_path_factory, points, marks, bom, title, ending):
    folder, (delimiter, decimal) = tmp_path_factory.mktemp("t"), marks
    points = [*points, (0.25, 1.5), (2.5, 0.5)]
    rows = [("x", "y"), *([repr(value).replace(".", decimal) for value in point] for point in points)]
    (folder / "a.CSV").write_bytes((bom + title + ending.join(map(delimiter.join, rows))).encode())
    store = convert(folder / "a.CSV", folder / "s")
    np.testing.assert_array_equal(store.read(), np.array(points, "f4"))
    assert store.channels == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,234;2\n3;4,500\n", "line 2: '1,234' may be a fraction or thousands"),
        ("x;y\n1,5;2\n3;4.5\n", "mixes marks"),
        ("x,y\n1,2\n3,oops\n5,6\n", "line 3: 'oops' in column y"),
        ("x,y\n1,\n3,4\n5,6\n", "line 2: '' in column y"),
        ("x,y\n1,2\n3,nan\n5,6\n", "line 3: 'nan'"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells"),
        ("x,y,z\n1,2,0.5 mm\n3,4,0.7 mm\n", "'0.5 mm' in column z is neither"),
        ("x,y\n", "no column of numbers"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "a.csv", tmp_path / "s")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1.5,2\n3,4\n", {}),
        (",x,y\n0,1.5,2\n1,3,4\n", {}),
        ("x;y\n1,500;2\n3;4\n", {"decimal": ","}),
        ("x,y,name\n1.5,2,a\n3,4,b\n", {}),
        ("x,y\nmm,m/s\n1.5,2\n3,4\n", {}),
        ("x [mm]  y [mm]\n-------------\n1.5 2,\n3 4,\n# end\n", {}),
        ("colour,x,y\n#ff0000,1.5,2\n#00ff00,3,4\n,,\nMean,2.25,3\n", {}),
        ("kind,x,y\nmax,1.5,2\nmax,3,4\n", {}),
        ("Source:,rig 2\n1.5,2\n3,4\n", {"channels": "x0,x1"}),
        ("1.5,7,2\n3,8,4\n", {"names": "a,b,c", "channels": "a,c"}),
    ],
)
def test_other_tables(tmp_path, text, options):
    (tmp_path / "a.csv").write_text(text)
    assert convert(tmp_path / "a.csv", tmp_path / "s", **options).read().tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("late", "message"),
    [("", None), ("x,y\n", None), (" , \n", None), ("1,inf\n", "line 604: 'inf'"), ("1,2,3\n", "line 604: 3 cells")],
)
def test_a_long_table_is_checked_to_its_end(tmp_path, late, message, monkeypatch):
    monkeypatch.setattr("datastore.convert.readers.tables._PART_BYTES", 2000)
    points = np.random.default_rng(0).standard_normal((900, 2), "f4")
    lines = [f"{x},{y}\n" for x, y in points]
    (tmp_path / "a.csv").write_text("".join(['"A title,\nin two lines"\n', "x,y\n", *lines[:600], late, *lines[600:]]))
    if message:
        with pytest.raises(InputError, match=message):
            convert(tmp_path / "a.csv", tmp_path / "s")
    else:
        store = convert(tmp_path / "a.csv", tmp_path / "s", channels=["y", "x"])
        np.testing.assert_array_equal(store.read(), points[:, ::-1])


@pytest.mark.parametrize("text", ["x\ty\n1,093.5\t0.25\n2\t1,000\n", "x;y\n1.093,5;0,25\n2;1.000\n"])
def test_a_number_with_both_marks_settles_which_is_which(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert convert(tmp_path / "a.csv", tmp_path / "s").read().tolist() == [[1093.5, 0.25], [2, 1000]]


def test_a_folder_for_each_class(tmp_path):
    for index in range(40):
        (folder := tmp_path / "in" / ("calm", "rough")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L" if index % 3 else "RGB", (5, 3), f"rgb({index},{index},{index})").save(folder / f"{index}.png")
    (tmp_path / "in" / "sizes.csv").write_text("w,h\n5,3\n")
    store = convert(tmp_path / "in", tmp_path / "s")
    np.testing.assert_array_equal(store.read(), np.broadcast_to(np.arange(40).reshape(-1, 1, 1, 1), (40, 3, 3, 5)))
    assert store.meta.classes == ["calm", "rough"] and store.per_frame("label").tolist() == [0, 1] * 20
    assert set(store.per_frame("label")[store.windows("test", 1)]) == {0, 1}
    damaged = bytearray((folder / "3.png").read_bytes())
    damaged[-24] ^= 1
    (folder / "3.png").write_bytes(damaged)
    with pytest.raises(InputError, match=r"3.png is not a readable picture"):
        convert(tmp_path / "in", tmp_path / "t")
    Image.new("RGB", (4, 3)).save(folder / "3.png")
    with pytest.raises(InputError, match=r"3.png is 4×3 pixels"):
        convert(tmp_path / "in", tmp_path / "t")


def test_a_table_beside_its_figures_is_the_data(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3,4\n")
    for name in ("scatter.png", "histogram.png"):
        Image.new("RGB", (4, 3)).save(tmp_path / name)
    assert convert(tmp_path, tmp_path / "s").kind == "points"
