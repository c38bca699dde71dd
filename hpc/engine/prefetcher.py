"""Makes the coming steps' batches on threads while the current step computes."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from hpc.engine.batching import Batching, share
from hpc.engine.task import Batch, Task

#: Below this, handing a batch between threads costs more than making it.
_WORTH_A_THREAD_SECONDS = 1e-3
_AHEAD = 3


class Prefetcher:
    """Gives this rank's passes for consecutive steps, each as (batch, its share of the global batch)."""

    def __init__(self, task: Task, batching: Batching, rank: int, device: torch.device, last: int) -> None:
        self._task, self._device, self._last = task, device, last
        mine = share(range(batching.batch), rank, batching.ranks)
        parts = [share(mine, part, batching.accumulation) for part in range(batching.accumulation)]
        # ZeRO reduces in every pass, so a rank that is one sample short repeats one with no weight.
        self._passes = [(slots or mine[:1], len(slots) / batching.batch) for slots in parts]
        # A torch operation on one of these threads would start a team of its own, to fight that of the training step.
        self._threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(_AHEAD, "feed", torch.set_num_threads, (1,))
        self._ahead: deque[Future[Batch]] = deque()
        self._seconds = 1.0
        self.passes = len(parts)
        #: The total time spent waiting for data.
        self.waited = 0.0
        self._next = -1

    def get(self, step: int, part: int) -> tuple[Batch, float]:
        began = time.perf_counter()
        index = step * self.passes + part
        if index != self._next:  # the first step, or one that is being tried again
            self._ahead.clear()
        self._next = index + 1
        current = self._ahead.popleft() if self._ahead else None
        if self._seconds > _WORTH_A_THREAD_SECONDS:
            for coming in range(self._next + len(self._ahead), min(self._next + _AHEAD, self._last * self.passes)):
                self._ahead.append(self._pool.submit(self._make, coming))
        batch = current.result() if current else self._make(index)
        self.waited += time.perf_counter() - began
        if self._device.type == "cuda":
            batch = {name: tensor.to(self._device, non_blocking=True) for name, tensor in batch.items()}
        return batch, self._passes[part][1]

    def _make(self, index: int) -> Batch:
        began = time.thread_time(), time.perf_counter()
        step, part = divmod(index, self.passes)
        batch = self._task.batch(step, self._passes[part][0])
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own current device
            batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
        # A short wait may be for the interpreter's lock; a long one is for the disk.
        elapsed = time.perf_counter() - began[1]
        self._seconds = 0.7 * self._seconds + 0.3 * (elapsed if elapsed > 0.02 else time.thread_time() - began[0])
        return batch

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)  # the count that was set last is the default of new threads
