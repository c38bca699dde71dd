"""The process group: who is in it, what each member may use, and the few collectives that the engine needs."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from datastore import InputError
from hpc.engine.config import Engine
from hpc.engine.devices import choose_device
from hpc.engine.placement import Placement, cores


class ProcessGroup:
    def __init__(self, placement: Placement, engine: Engine) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.leader = self.rank == 0
        self.device = choose_device(engine.device, placement.local_rank)
        self._host_group: Any = None
        if self.size > 1 or engine.backend == "deepspeed":
            self._join(placement, timedelta(seconds=engine.timeout))
        host, mine = socket.gethostname(), cores()
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        everyone = self.allgather((host, mine, gpu))
        gpus = [member[2] for member in everyone if member[2]]
        if len(set(gpus)) < len(gpus):
            raise InputError(f"{len(gpus)} ranks would share {len(set(gpus))} GPU(s). Start one rank per GPU.")
        neighbours = [member[1] for member in everyone if member[0] == host]
        self.local_size = len(neighbours)
        # A launcher may have bound each rank to cores of its own, or left all ranks on all cores.
        self.threads = placement.threads or max(1, len(mine) // sum(bool(mine & theirs) for theirs in neighbours))
        torch.set_num_threads(self.threads)

    def _join(self, placement: Placement, timeout: timedelta) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        where: dict[str, Any] = {"init_method": placement.endpoint} if self.size > 1 else {"store": dist.HashStore()}
        try:
            dist.init_process_group(backend, rank=self.rank, world_size=self.size, timeout=timeout, **where)
        except (RuntimeError, ValueError) as error:
            raise ConnectionError(
                f"rank {self.rank} of {self.size} could not meet the others at {placement.endpoint}: "
                f"{str(error).splitlines()[0]}"
            ) from error
        if backend == "nccl":  # flags and small objects stay on the host, clear of the GPU's queue
            self._host_group = dist.new_group(backend="gloo", timeout=timeout)

    def allgather(self, value: Any, /) -> list[Any]:
        gathered = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value, self._host_group)
        return gathered

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._host_group)
        return total.tolist()

    def __enter__(self) -> "ProcessGroup":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After a failure the other ranks may be gone, and an orderly shutdown would wait for them.
        if dist.is_initialized() and (kind is None or self.size == 1):
            dist.destroy_process_group()
