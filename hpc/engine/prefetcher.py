"""Makes the coming steps' batches on threads while the current step computes."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from hpc.engine.batching import BatchPlan, share
from hpc.engine.task import Batch, Task

#: Below this, handing a batch between threads costs more than making it.
_WORTH_A_THREAD_SECONDS = 1e-3
#: A shorter wait may be for the interpreter's lock; a longer one is for the disk.
_DISK_SECONDS = 0.02
_AHEAD = 3


def to_device(batch: Batch, device: torch.device) -> Batch:
    """The batch with its tensors on a device, without waiting for them to arrive."""
    return {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}


class Prefetcher:
    """Gives this rank's passes of consecutive steps, up to `total_steps`."""

    def __init__(
        self, task: Task[Any, Any], plan: BatchPlan, rank: int, device: torch.device, total_steps: int
    ) -> None:
        self._task, self._device = task, device
        mine = share(range(plan.batch), rank, plan.ranks)
        parts = [share(mine, part, plan.accumulation) for part in range(plan.accumulation)]
        # ZeRO reduces in every pass, so a rank that is one sample short repeats one with no weight.
        self._slots = [slots or mine[:1] for slots in parts]
        #: Each pass's share of the global batch.
        self.shares = [len(slots) / plan.batch for slots in parts]
        #: The total seconds spent waiting for data.
        self.waited = 0.0
        self._total_passes = total_steps * plan.accumulation
        # A torch operation on one of these threads would start a team of its own, to fight that of the training step.
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(_AHEAD, "prefetch", torch.set_num_threads, (1,))
        self._ahead: deque[Future[Batch]] = deque()
        #: A running mean of the time that a batch takes to make.
        self._seconds = 1.0
        self._next = -1

    def get(self, step: int, part: int) -> Batch:
        """One pass of a step, on the device."""
        began = time.perf_counter()
        index = step * len(self.shares) + part
        if index != self._next:  # the first step, or one that is being tried again
            self._ahead.clear()
        self._next = index + 1
        current = self._ahead.popleft() if self._ahead else None
        if self._seconds > _WORTH_A_THREAD_SECONDS:
            for coming in range(self._next + len(self._ahead), min(self._next + _AHEAD, self._total_passes)):
                self._ahead.append(self._pool.submit(self._make, coming))
        batch = current.result() if current else self._make(index)
        self.waited += time.perf_counter() - began
        return to_device(batch, self._device)

    def _make(self, index: int) -> Batch:
        began, began_computing = time.perf_counter(), time.thread_time()
        step, part = divmod(index, len(self.shares))
        batch = self._task.batch(step, self._slots[part])
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own current device
            batch = {k: v.pin_memory() if isinstance(v, Tensor) else v for k, v in batch.items()}
        elapsed = time.perf_counter() - began
        seconds = elapsed if elapsed > _DISK_SECONDS else time.thread_time() - began_computing
        self._seconds = 0.7 * self._seconds + 0.3 * seconds
        return batch

    def close(self) -> None:
        """Ends the threads."""
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)  # the count that was set last is the default of new threads
