"""A lock that holds across nodes, also on file systems whose `flock` is local to a node or missing.

The lock is a lease: a file that is created exclusively, names its holder, and is touched every few seconds. Another
process takes it over at once if the holder died on the same machine, and otherwise after watching it stay untouched.
No two clocks are compared for that. Where `flock` works, it is held too, so a holder that is merely suspended keeps it.
"""

import fcntl
import json
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from datastore.common.errors import Failure, InputError
from datastore.common.progress import Progress

#: The lease of `.lock` is `.lock.eddyline-lease`, so a user's own `.lock` is never touched.
LEASE_SUFFIX = ".eddyline-lease"
HEARTBEAT_SECONDS = 2.0
#: A holder on another machine is dead once its lease has been seen untouched for this long.
EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.1
#: A process with the holder's id that started at another time is another process.
_SAME_START_SECONDS = 2.0


class LockLost(Failure):
    """Another process has taken over this one's lock, so this one must write no more."""


class _Holder(NamedTuple):
    host: str
    #: Tells apart machines and containers that share a host name.
    machine: str
    pid: int
    #: In seconds since the machine started, which a change of the clock leaves alone.
    started: float
    #: The lease's own inode, which a copy of the folder does not share.
    inode: int


class _Sighting(NamedTuple):
    """A lease as it was at one moment. `holder` is None while it is being written, or if the disk was full."""

    holder: _Holder | None
    inode: int
    touched: float
    flocked: bool

    def alive(self) -> bool | None:
        """Whether the holder lives, or None if only its heartbeat can tell."""
        holder = self.holder
        if holder is None or (holder.host, holder.machine) != (socket.gethostname(), _machine()):
            return True if self.flocked else None
        started = _started(holder.pid)
        if started is None:  # some sites hide other users' processes
            return self.flocked and psutil.pid_exists(holder.pid) and holder.pid not in psutil.pids()
        return holder.inode == self.inode and abs(started - holder.started) < _SAME_START_SECONDS


class Lease:
    """A lock that this process holds."""

    def __init__(self, file: Path, descriptor: int) -> None:
        self.file, self._descriptor = file, descriptor
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heart.start()

    def held(self) -> bool:
        """Whether the lease on disk is still this one."""
        try:
            with self.file.open("rb") as file:  # opening makes NFS ask its server, where `stat` trusts a cache
                return os.path.samestat(os.fstat(file.fileno()), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def check(self) -> None:
        """Raises LockLost unless the lock is still ours."""
        if not self.held():
            raise LockLost(
                f"this process no longer holds the lock on {self.file.parent}, so it stopped writing. Another one took "
                "over while this one was suspended or cut off, or the folder was moved."
            )

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # a file server may be back by the next beat
                os.utime(self._descriptor)

    def release(self) -> None:
        """Gives the lock up. A lease that another has taken over is left alone."""
        self._released.set()
        self._heart.join()
        try:
            if self.held():
                self.file.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)


_held: list[Lease] = []


@contextmanager
def locked(path: Path, busy: str) -> Iterator[Lease]:
    """Holds the exclusive lock named `path`, or raises InputError(busy).

    While it is held, each write of `atomic_io` into `path`'s folder first checks that it still is.
    """
    if _flocked_by_version_1(path):
        raise InputError(f"{busy} (an earlier Eddyline, or another program). Wait for it, or stop it.")
    file = _lease_file(path)
    lease = Lease(file, _acquire(file, busy))
    _held.append(lease)
    try:
        yield lease
    finally:
        _held.remove(lease)
        lease.release()


def is_locked(path: Path) -> bool:
    """Whether a live process holds the lock. It never waits, so it judges a remote heartbeat by the clock."""
    seen = _look(_lease_file(path))
    if seen is None:
        return _flocked_by_version_1(path)
    alive = seen.alive()
    return time.time() - seen.touched < 2 * EXPIRY_SECONDS if alive is None else alive


def check_locks(path: Path) -> None:
    """Raises LockLost if this process has lost its lock on a folder that holds `path`."""
    for lease in list(_held):
        if Path(os.path.realpath(path.parent)).is_relative_to(lease.file.parent):
            lease.check()


def is_lease(name: str) -> bool:
    """Whether a file of this name is a lease, or a bid to take one over."""
    return name.rstrip("+").endswith(LEASE_SUFFIX)


class Locking(NamedTuple):
    """How locking works in one folder."""

    works: bool
    description: str


def describe_locking(folder: Path) -> Locking:
    """Tries the lock in `folder`, and leaves nothing behind."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".eddyline-", dir=folder) as scratch,
            locked(Path(scratch, "probe"), "the probe is locked") as lease,
        ):
            seen = _look(lease.file)
            with suppress(FileExistsError), lease.file.open("x"):
                return Locking(False, "a file can be created twice here, so nothing keeps two jobs out of one run")
    except OSError as error:
        return Locking(False, f"cannot write in {folder}: {error.strerror}")
    means = "a lease and flock" if seen and seen.flocked else "a lease (this file system has no flock)"
    return Locking(True, f"{means}; after a kill, a job on another node gets in within {EXPIRY_SECONDS:g} s")


def _lease_file(path: Path) -> Path:
    return path.parent.resolve() / (path.name + LEASE_SUFFIX)


def _acquire(file: Path, busy: str) -> int:
    """Creates the lease, or takes it from a dead holder. Returns its open descriptor."""
    while True:
        with suppress(FileExistsError):
            return _create(file)
        dead = _await_death(file, busy)
        if dead is None:
            continue
        # Of several that saw the same dead lease, only the holder of the bid may replace it.
        bid = file.with_name(file.name + "+")
        descriptor = _acquire(bid, busy)
        if _look(file) == dead:
            bid.replace(file)
            return descriptor
        bid.unlink()
        os.close(descriptor)


def _create(file: Path) -> int:
    descriptor = os.open(file, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
    with suppress(OSError):  # the lease does without flock
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    pid = os.getpid()
    holder = _Holder(socket.gethostname(), _machine(), pid, _started(pid) or 0, os.fstat(descriptor).st_ino)
    with suppress(OSError):  # and without a name, so that a full disk does not stand in its way
        os.write(descriptor, json.dumps(holder._asdict()).encode())
        os.fsync(descriptor)
    return descriptor


def _await_death(file: Path, busy: str) -> _Sighting | None:
    """The lease once its holder is known to be dead, or None if it is gone. A live holder is an InputError."""
    first = seen = _look(file)
    began, announced = time.monotonic(), False
    while seen is not None:
        alive, waited = seen.alive(), time.monotonic() - began
        if alive is False or (alive is None and seen == first and waited > EXPIRY_SECONDS):
            return seen
        if alive or seen != first:
            who = f"process {seen.holder.pid} on {seen.holder.host}" if seen.holder else "just started"
            raise InputError(f"{busy} ({who}). Wait for it, or stop it.")
        if waited > 3 * HEARTBEAT_SECONDS and not announced:
            announced = True
            Progress("lock").say(
                f"The holder of {file} is silent. Taking over if it stays so for {EXPIRY_SECONDS:g} s."
            )
        time.sleep(_POLL_SECONDS)
        seen = _look(file)
    return None


def _look(file: Path) -> _Sighting | None:
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    with open(descriptor, "rb") as opened:
        try:
            holder = _Holder(**json.load(opened))
        except (ValueError, TypeError):
            holder = None
        status = os.fstat(descriptor)
        return _Sighting(holder, status.st_ino, status.st_mtime, _flocked(descriptor))


def _flocked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _flocked_by_version_1(path: Path) -> bool:
    """Version 1 held `flock` on `path` itself, and its jobs may outlast an upgrade."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return _flocked(file.fileno())
    return False


def _machine() -> str:
    """The set of processes whose ids mean here what they mean to us: on Linux, one boot's process namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _started(pid: int) -> float | None:
    """When a process started, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None
