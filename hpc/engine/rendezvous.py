"""Where ranks find each other, and the network interface by which they then talk."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from urllib.parse import urlsplit

import psutil
import torch.distributed as dist

from hpc.engine.placement import Placement

_INTERFACE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9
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


def _address_of(host: str) -> str:
    """IPv4 if the host has it, since that is what gloo takes of an interface."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def interface_towards(host: str) -> str | None:
    """The name of the network interface by which this machine reaches `host`."""
    address = _address_of(host)
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _ANY_PORT))  # a datagram socket only looks up the route, and sends nothing
        own = probe.getsockname()[0].partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    return None


def _shared_address(host: str, placement: Placement, meeting: dist.Store) -> str:
    """The address of rank 0's machine as the other machines know it. On that machine its name may mean the loopback."""
    mine = _address_of(host)
    meeting.set(f"address/{placement.rank}", mine)
    if not ip_address(mine).is_loopback:
        return mine
    known = (meeting.get(f"address/{rank}").decode() for rank in range(placement.size))
    return next((address for address in known if not ip_address(address).is_loopback), mine)


@contextmanager
def gloo_towards_rank_0(placement: Placement, meeting: dist.Store) -> Iterator[None]:
    """Has gloo use the interface that reaches rank 0, unless the user has named one. Every rank calls this.

    By itself gloo takes whatever this machine's name resolves to, which on many systems is the loopback.
    """
    host = urlsplit(placement.endpoint or "").hostname
    interface = interface_towards(_shared_address(host, placement, meeting)) if host and placement.size > 1 else None
    if interface is None or _INTERFACE in os.environ:
        yield
        return
    os.environ[_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[_INTERFACE]
