"""The rule of ownership, and the lock."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import datastore
from datastore import InputError
from datastore.common import atomic_io, locking, ownership
from datastore.convert import target
from tests.datastore.stores import store_of
from tests.support import ROOT

OURS = ownership.matching(r"run\.json", r"checkpoints/step-\d+/model")


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def test_only_our_files_are_removed_and_links_are_never_followed(tmp_path):
    folder, theirs = tmp_path / "run", [".lock", ".partial-x", ".work/a", "checkpoints/step-1/notes", "report.html"]
    put(folder, *theirs, "run.json", "checkpoints/step-1/model", "checkpoints/step-2/model", ".partial-0123456789ab/a")
    put(tmp_path, "elsewhere/model")
    (folder / "checkpoints/step-3").symlink_to(tmp_path / "elsewhere")
    assert ownership.foreign_files(folder, OURS) == sorted(folder / name for name in [*theirs, "checkpoints/step-3"])
    with pytest.raises(InputError, match=r"\.lock, \.partial-x, \.work/a, and 3 more"):
        ownership.refuse_foreign(folder, OURS)
    ownership.remove_ours(folder, OURS, last="run.json")
    atomic_io.remove_partial(folder)
    assert names_in(folder) == theirs and not (folder / "checkpoints/step-2").exists()
    assert (folder / "checkpoints/step-3/model").exists()


def test_an_output_that_is_or_holds_an_input_is_refused_under_any_name(tmp_path):
    put(tmp_path, "out/data/a", "out/run.json")
    (tmp_path / "link").symlink_to(tmp_path / "out/data")
    os.link(tmp_path / "out/data/a", tmp_path / "hard")
    for output, given in [("link", "out/data"), ("out", "link"), ("out/data/..", "link/a"), ("hard", "link/a")]:
        with pytest.raises(InputError, match="input of this command"):
            ownership.protect_inputs(tmp_path / output, [tmp_path / given])
    ownership.protect_inputs(tmp_path / "out", [tmp_path / "link"], OURS)
    with pytest.raises(InputError, match="input of this command"):
        ownership.protect_inputs(tmp_path / "out", [tmp_path / "out/run.json"], OURS)


def test_a_loose_file_is_replaced_only_while_it_is_as_we_left_it(tmp_path):
    path = tmp_path / "summary.csv"
    for text in ("a\r\n", "b\r\n"):
        ownership.write_text(path, text)
    assert path.read_bytes() == b"b\r\n" and len(names_in(tmp_path)) == 2
    assert not ownership.foreign_files(tmp_path, OURS) and ownership.free_name(path) == path
    (tmp_path / "copy.csv").write_bytes(path.read_bytes())
    (tmp_path / "link.csv").symlink_to(tmp_path / "nowhere")
    path.write_text("edited")
    for name, why in [("summary", "has been changed"), ("copy", "not written by"), ("link", "not written by")]:
        with pytest.raises(InputError, match=why):
            ownership.write_text(tmp_path / f"{name}.csv", "c")
        ownership.remove_file(tmp_path / f"{name}.csv")
        assert os.path.lexists(tmp_path / f"{name}.csv")
    assert path.read_text() == "edited" and ownership.free_name(path).name == "summary-2.csv"


def test_the_reports_and_summaries_of_version_1_are_ours(tmp_path):
    files = sorted((ROOT / "tests/fixtures/version-1-summary").iterdir())
    assert len(files) == 4 and all(map(ownership.is_ours, files))
    put(tmp_path, *(file.name for file in files))
    (tmp_path / "summary.json").write_text('{"rows": [], "complete": true, "missing": [], "notes": []}')
    assert not any(map(ownership.is_ours, tmp_path.iterdir()))


@pytest.mark.parametrize("moves", [0, 3, 12])
def test_a_replacement_that_is_killed_while_it_moves_files_is_completed(tmp_path, monkeypatch, moves):
    old, new = np.random.default_rng(0).standard_normal((2, 6, 2, 3, 4)).astype("f4")
    store_of(tmp_path / "s", old, shard_bytes=96)
    move, left = target.shutil.move, iter(range(moves))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(target.shutil, "move", lambda *paths: (next(left), move(*paths)))
        store_of(tmp_path / "s", new, shard_bytes=192, overwrite=True)
    with pytest.raises(InputError, match="unfinished"):
        datastore.open(tmp_path / "s")
    store = store_of(tmp_path / "s", new)
    np.testing.assert_array_equal(store.read(), new)
    assert len(list(store.fields.path.iterdir())) == 4 and not list(store.path.glob(".*"))


@pytest.fixture(params=["local", "missing"])
def other_node(request, monkeypatch):
    """Each caller seems to be on a node of its own, whose flock knows nothing of the others, or does not exist."""

    def flock(descriptor, operation):
        if request.param == "missing":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locking, "_machine", lambda: os.urandom(8).hex())
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(locking, "_POLL_SECONDS", 0.01)


def test_a_live_holder_on_another_node_keeps_the_lock(tmp_path, other_node):
    with locking.locked(tmp_path / ".lock", "busy"):
        with (
            pytest.raises(InputError, match=rf"busy \(process {os.getpid()}"),
            locking.locked(tmp_path / ".lock", "busy"),
        ):
            pass
        assert locking.is_locked(tmp_path / ".lock")
    assert not locking.is_locked(tmp_path / ".lock") and locking.describe_locking(tmp_path).works
    assert not list(tmp_path.iterdir())


def test_a_silent_holder_loses_the_lock_and_then_writes_nothing(tmp_path, other_node, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 1000)
    monkeypatch.setattr(locking, "EXPIRY_SECONDS", 0.05)
    put(tmp_path, "weights")
    with locking.locked(tmp_path / ".lock", "busy") as first, locking.locked(tmp_path / ".lock", "busy") as second:
        assert second.held() and not first.held()
        for write in (atomic_io.remove, lambda path: atomic_io.write_text(path, "stale")):
            with pytest.raises(locking.LockLost):
                write(tmp_path / "weights")
    assert names_in(tmp_path) == ["weights"] and (tmp_path / "weights").read_text() == "weights"


def test_of_many_that_find_a_dead_lease_one_takes_it(tmp_path, other_node, monkeypatch):
    (tmp_path / f".lock{locking.LEASE_SUFFIX}").write_text(json.dumps(dict.fromkeys(locking._Holder._fields, 0)))
    monkeypatch.setattr(locking._Sighting, "alive", lambda seen: seen.holder is None or seen.holder.pid != 0)
    together = threading.Barrier(8)

    def contend(_):
        together.wait()
        with suppress(InputError), locking.locked(tmp_path / ".lock", "busy") as lease:
            together.wait()
            return lease.held()
        together.wait()

    with ThreadPoolExecutor(8) as pool:
        assert [held for held in pool.map(contend, range(8)) if held is not None] == [True]


def test_a_holder_killed_on_this_machine_never_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited"))
    put(tmp_path, ".lock")
    code = "import sys, pathlib\nfrom datastore.common.locking import locked\n"
    code += "with locked(pathlib.Path(sys.argv[1]), ''): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / ".lock"], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match=f"process {holder.pid}"), locking.locked(tmp_path / ".lock", "busy"):
            pass
        holder.kill()
    with locking.locked(tmp_path / ".lock", "busy") as lease:
        assert lease.held()
    assert names_in(tmp_path) == [".lock"] and (tmp_path / ".lock").read_text() == ".lock"
