"""The process group: who is in it, what each member may use, and the few collectives that the engine needs."""

import itertools
import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from datastore import InputError
from datastore.common.errors import Stopped
from hpc.engine import rendezvous
from hpc.engine.config import Engine
from hpc.engine.devices import choose_device
from hpc.engine.placement import Placement, cores

T = TypeVar("T")
_groups_formed = itertools.count()


class _Member(NamedTuple):
    host: str
    cores: frozenset[int]
    gpu: str | None


class _Report(NamedTuple):
    """What a rank says while rank 0 works alone."""

    stop_reason: str | None
    finished: bool = False
    result: Any = None
    error: Exception | None = None


class ProcessGroup:
    """The ranks of one job, as a context manager. Gradients travel by NCCL between GPUs, and all else by gloo."""

    def __init__(self, placement: Placement, engine: Engine) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.leader = self.rank == 0
        self.device = choose_device(engine.device, placement)
        #: The bytes that this node's ranks may use together.
        self.node_memory = placement.node_memory()
        self._host_group: Any = None
        self._joined = self.size > 1 or engine.backend == "deepspeed"
        if self._joined:
            self._join(placement, timedelta(seconds=engine.timeout))
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        me = _Member(socket.gethostname(), cores(), gpu)
        everyone: list[_Member] = self.allgather(me)
        gpus = [member.gpu for member in everyone if member.gpu]
        if len(set(gpus)) < len(gpus):
            raise InputError(f"{len(gpus)} ranks would share {len(set(gpus))} GPU(s). Start one rank per GPU.")
        if 0 < len(gpus) < self.size:
            raise InputError(f"only {len(gpus)} of the {self.size} ranks have a GPU")
        neighbours = [member for member in everyone if member.host == me.host]
        self.local_size = len(neighbours)
        # A launcher may have bound each rank to cores of its own, or left all ranks on all cores.
        sharing = [member for member in neighbours if member.cores & me.cores]
        self.threads = placement.threads or max(1, len(me.cores) // len(sharing))
        torch.set_num_threads(self.threads)

    def _join(self, placement: Placement, timeout: timedelta) -> None:
        if dist.is_initialized():
            raise InputError("torch.distributed is already initialised here, and Eddyline forms its own process group")
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        try:
            # A store can outlive a group, and a later group must not read the addresses of an earlier one.
            store = dist.PrefixStore(f"eddyline-{next(_groups_formed)}", rendezvous.store(placement, timeout))
            with rendezvous.gloo_towards_rank_0(placement, store):
                dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
                if backend == "nccl":  # flags and small objects stay on the host, clear of the GPU's queue
                    self._host_group = dist.new_group(backend="gloo", timeout=timeout)
        except (RuntimeError, ValueError, OSError) as error:
            raise ConnectionError(
                f"rank {self.rank} of {self.size} could not meet the others at {placement.endpoint}: "
                f"{str(error).splitlines()[0]}"
            ) from error

    def allgather(self, value: Any, /) -> list[Any]:
        """Every rank's value, which must be small."""
        gathered = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value, self._host_group)
        return gathered

    def sum(self, values: list[float]) -> list[float]:
        """The sums over the ranks, in float64."""
        if self.size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._host_group)
        return total.tolist()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites CPU tensors with rank 0's."""
        if self.size == 1:
            return
        for tensor in tensors:
            dense = tensor.contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), 0, self._host_group)  # gloo knows few types
            tensor.copy_(dense)

    def while_leader(self, work: Callable[[Callable[[], None]], T], stop_reason: Callable[[], str | None]) -> T:
        """Runs long `work` on rank 0, and gives its result or its error to every rank.

        `work` gets a function to call now and then, which raises Stopped once any rank has a `stop_reason`. Those
        calls also tell the waiting ranks that rank 0 is alive, so the work may outlast their timeout.
        """

        def check_stop() -> None:
            for report in self.allgather(_Report(stop_reason())):
                if report.stop_reason:
                    raise Stopped(f"stopped by {report.stop_reason} before the first step", 0)

        if self.leader:
            try:
                last = _Report(None, finished=True, result=work(check_stop))
            except Exception as error:
                last = _Report(None, finished=True, error=error)
            self.allgather(last)
        else:
            last = _Report(None)
            while not last.finished:
                last = self.allgather(_Report(stop_reason()))[0]
        if last.error:
            raise last.error
        return last.result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After a failure the other ranks may be gone, and an orderly shutdown would wait for them.
        if self._joined and (kind is None or self.size == 1):
            dist.destroy_process_group()
