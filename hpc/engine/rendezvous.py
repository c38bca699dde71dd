"""Where ranks find each other, and the network interface by which they then talk."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

import psutil
import torch.distributed as dist

from hpc.engine.placement import Placement

_INTERFACE = "GLOO_SOCKET_IFNAME"
#: Kept for the life of the process: rank 0's store is the server, and a faster rank may already be in the next group.
_stores: dict[str, dist.Store] = {}


def store(placement: Placement, timeout: timedelta) -> dist.Store:
    """The key-value store at the placement's endpoint, through which its ranks exchange addresses."""
    if placement.size == 1 or placement.endpoint is None:
        return dist.HashStore()
    if placement.endpoint not in _stores:
        found = dist.rendezvous(placement.endpoint, placement.rank, placement.size, timeout=timeout)
        _stores[placement.endpoint] = next(found)[0]
    _stores[placement.endpoint].set_timeout(timeout)
    return _stores[placement.endpoint]


def interface_towards(host: str) -> str | None:
    """The name of the network interface by which this machine reaches `host`."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # a datagram socket only looks up the route, and sends nothing
        return _interface_with(probe.getsockname()[0])


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    return None


@contextmanager
def gloo_towards(endpoint: str | None) -> Iterator[None]:
    """Has gloo use the interface that reaches rank 0, unless the user has named one.

    By itself it takes whatever this machine's name resolves to, which on many systems is the loopback.
    """
    host = urlsplit(endpoint).hostname if endpoint else None
    interface = interface_towards(host) if host and _INTERFACE not in os.environ else None
    if interface is None:
        yield
        return
    os.environ[_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[_INTERFACE]
