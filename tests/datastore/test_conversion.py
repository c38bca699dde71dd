"""Conversion under MPI, kills, full disks and damage, with real processes."""

import functools
import hashlib
import http.server
import os
import pickle
import random
import signal
import socket
import threading
import time

import numpy as np
import pytest

import datastore
from datastore import InputError
from datastore.common.errors import Stopped
from datastore.convert import writer
from datastore.convert.fetch import Remote, fetch
from tests.commands import refusal, run_json
from tests.support import (
    BIN,
    EDDYLINE,
    cli,
    cli_json,
    convert,
    finish,
    flip_bit,
    public,
    refused,
    save_cubes,
    solenoidal,
    start,
    until,
)

SMALL = ["--shard-mb", "0.06"]


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    fields = solenoidal(100)
    return fields, save_cubes(tmp_path_factory.mktemp("cubes"), fields)


def receipts(store):
    return list((store / ".work").glob("shard-*"))


def test_one_two_and_three_mpi_ranks_give_equal_stores(cubes, tmp_path):
    fields, source = cubes
    serial = convert(source, tmp_path / "serial")
    for ranks in (1, 2, 3):
        mpi = [BIN / "mpiexec", "-n", ranks, *EDDYLINE]
        assert cli_json("data", "convert", source, tmp_path / str(ranks), *SMALL, program=mpi)["shards_written"] == 100
        store = datastore.open(tmp_path / str(ranks))
        np.testing.assert_array_equal(store.read(), fields)
        assert store.meta.statistics == serial.meta.statistics and store.identity() == serial.identity()


def test_slabs_on_ranks_and_threads_give_the_same_store_and_are_repaired_alone(tmp_path):
    fields = np.random.default_rng(0).standard_normal((3, 4, 37, 50, 41)).astype("f4")
    source = save_cubes(tmp_path / "in", fields.transpose(0, 1, 4, 3, 2))
    whole = convert(source, tmp_path / "whole", axes="xyz")
    options = ("--axes", "xyz", "--shard-mb", "0.3")
    cli(
        "data",
        "convert",
        source,
        tmp_path / "mpi",
        *options,
        "--compress",
        program=[BIN / "mpiexec", "-n", 2, *EDDYLINE],
    )
    threaded = convert(source, tmp_path / "threads", writer.WriteOptions(threads=3, shard_bytes=300_000), axes="xyz")
    for store in (datastore.open(tmp_path / "mpi"), threaded):
        assert store.fields.slabs == 5 and store.identity() == whole.identity()
        flip_bit(store.fields.file(6))
        store.fields.file(8).unlink()
        with pytest.raises(InputError, match=r"c\.1\.0\.1\.0\.0 is damaged"):
            store.read(1, 2, (slice(9, 10), slice(None), slice(None)))
        assert run_json("data", "convert", source, store.path, *options)["shards_written"] == 2
        np.testing.assert_array_equal(datastore.open(store.path).read(), fields)
        assert run_json("data", "verify", store.path)["faults"] == []


def test_a_repair_from_a_source_with_other_values_changes_nothing(tmp_path):
    fields = solenoidal(4)
    source = save_cubes(tmp_path / "in", fields)
    store = convert(source, tmp_path / "s")
    file = next(source.iterdir())
    status = file.stat()
    np.save(file, -np.load(file))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    store.fields.file(0).unlink()
    assert "no longer gives the values" in refusal("data", "convert", source, store.path)
    assert not store.fields.file(0).exists()


def test_a_stop_can_be_passed_between_ranks():
    passed = pickle.loads(pickle.dumps(Stopped("stopped", 3)))
    assert (str(passed), passed.progress) == ("stopped", 3)


def test_bad_input_on_one_mpi_rank_ends_all(tmp_path):
    fields = solenoidal(4)
    fields[1, 3, 0, 0, 0] = np.nan
    mpi = [BIN / "mpiexec", "-n", 2, *EDDYLINE]
    done = cli("data", "convert", save_cubes(tmp_path / "in", fields), tmp_path / "s", *SMALL, program=mpi, status=None)
    assert done.returncode and done.stderr.count("p_9.970.npy holds NaN") == 1


def test_ranks_of_torchrun_share_one_conversion(cubes, tmp_path):
    torchrun = [BIN / "torchrun", "--standalone", "--no-python", "--nproc-per-node", 2, *EDDYLINE]
    assert cli_json("data", "convert", cubes[1], tmp_path / "s", *SMALL, program=torchrun)["shards_written"] == 100
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), cubes[0])


def test_a_second_conversion_is_stopped_and_a_stopped_one_continues(cubes, tmp_path):
    fields, source = cubes
    command = ("data", "convert", source, tmp_path / "s", *SMALL)
    first = start(*command)
    until(lambda: receipts(tmp_path / "s"), every=0.001)
    first.send_signal(signal.SIGSTOP)
    assert "another conversion" in refused(*command)
    assert "unfinished" in refused("data", "info", tmp_path / "s")
    first.send_signal(signal.SIGTERM)
    first.send_signal(signal.SIGCONT)
    assert "stopped with" in finish(first, 1).stderr
    left = 100 - len(receipts(tmp_path / "s"))
    assert cli_json(*command)["shards_written"] == left < 100
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), fields)


def test_kills_never_leave_a_store_with_wrong_data(cubes, tmp_path):
    (fields, source), chance, unfinished = cubes, random.Random(0), 0
    for attempt in range(10):
        store = tmp_path / str(attempt // 3)
        process, target = start("data", "convert", source, store, *SMALL), chance.randrange(100)
        until(lambda: len(receipts(store)) >= target or process.poll() is not None, every=0.001)  # noqa: B023
        time.sleep(chance.random() * 0.02)
        process.kill()
        finish(process, None)
        try:
            opened = datastore.open(store)
        except InputError:
            unfinished += 1
        else:
            np.testing.assert_array_equal(opened.read(), fields)
    assert unfinished >= 5
    for store in list(tmp_path.iterdir()):
        cli("data", "convert", source, store, *SMALL)
        np.testing.assert_array_equal(datastore.open(store).read(), fields)
        assert not list(store.rglob(".*"))


def test_changed_sources_are_noticed(tmp_path):
    fields = solenoidal(60)
    command = ("data", "convert", save_cubes(tmp_path / "in", fields), tmp_path / "s", *SMALL)
    process = start(*command)
    until(lambda: len(receipts(tmp_path / "s")) > 2, every=0.001)
    process.kill()
    finish(process, None)
    fields[0] += 1
    save_cubes(tmp_path / "in", fields[:1])
    assert "changed since the last attempt" in cli(*command).stderr
    np.testing.assert_array_equal(datastore.open(tmp_path / "s").read(), fields)


def test_a_full_disk(cubes, small_disk):
    fields, source = cubes
    command = ("data", "convert", source, small_disk / "s", *SMALL)
    process = start(*command)
    until(lambda: receipts(small_disk / "s"), every=0.001)
    (small_disk / "filler").write_bytes(bytes(3 << 20))
    assert "No space left" in finish(process, 1).stderr
    assert "unfinished" in refused("data", "info", small_disk / "s")
    assert "MiB free" in refused(*command)
    (small_disk / "filler").unlink()
    cli(*command)
    np.testing.assert_array_equal(datastore.open(small_disk / "s").read(), fields)


def test_verify_names_bad_shards_and_converting_again_repairs_only_those(cubes, tmp_path):
    fields, source = cubes
    command = ("data", "convert", source, tmp_path / "s", "--shard-mb", "1")
    cli(*command)
    store = datastore.open(tmp_path / "s")
    bad = [store.fields.file(1), store.fields.file(4), store.arrays["frame_mean"].file(0), store.arrays["time"].file(0)]
    bad[0].unlink()
    for file in bad[1:]:
        flip_bit(file)
    report = cli("data", "verify", store.path, status=1).stdout
    assert all(str(file) in report for file in bad) and len(report.splitlines()) == 5
    untouched = store.fields.file(0).stat().st_ino
    assert cli_json(*command)["shards_written"] == 2
    assert store.fields.file(0).stat().st_ino == untouched
    assert cli_json("data", "verify", store.path)["faults"] == []
    np.testing.assert_array_equal(store.read(), fields)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield tmp_path / "served", f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_fetch_checks_what_it_downloads(server, tmp_path):
    served, url = server
    (served / "a.bin").write_bytes(b"data")
    digest = hashlib.sha256(b"data").hexdigest()
    with pytest.raises(InputError, match="checksum"):
        fetch([Remote(f"{url}/a.bin", "sha256:" + "0" * 64)], tmp_path / "d")
    assert not list((tmp_path / "d").iterdir())
    remote = Remote(f"{url}/a.bin", f"sha256:{digest}")
    assert fetch([remote], tmp_path / "d") == {str(tmp_path / "d" / "a.bin"): digest}
    (served / "a.bin").unlink()
    assert fetch([remote], tmp_path / "d")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = refused(
            "data", "fetch", "cifar10", tmp_path, "--mirror", f"http://127.0.0.1:{closed.getsockname()[1]}"
        )
    assert "offline" in message and "login node" in message


def test_fetch_knows_the_datasaurus_checksum(server, tmp_path):
    table = public("datasaurus/DatasaurusDozen-Long.tsv")
    (server[0] / table.name).write_bytes(table.read_bytes())
    cli("data", "fetch", "datasaurus", tmp_path / "d", "--mirror", server[1])
    assert (tmp_path / "d" / table.name).read_bytes() == table.read_bytes()
