"""Measures the memory and the arithmetic of a training pass by taking one, so that a model need not declare them."""

import gc
import math
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpc.engine.backend import LossModule, trainable
from hpc.engine.devices import autocast, true_float32
from hpc.engine.model import Model
from hpc.engine.prefetcher import to_device
from hpc.engine.task import Task

#: For what a count of tensors cannot see: the allocator's rounding, and the scratch space of kernels.
_MARGIN = 1.05


class _OverLimit(Exception):
    """Ends a trial before it uses up the machine's memory."""


class _Meter(TorchDispatchMode):
    """Counts the FLOPs of torch's operations, and the most bytes of new tensors that are alive on one device."""

    def __init__(self, device: torch.device, limit: float) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self.flops = self.peak = 0
        self._device, self._limit, self._formulas = device, limit, flop_registry
        self._alive: dict[int, int] = {}
        self._bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if formula := self._formulas.get(operation.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        given = {id(storage) for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if id(storage) not in given and id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._bytes)
        if self.peak > self._limit:
            raise _OverLimit
        return result

    def _storages(self, values: Any) -> list[torch.UntypedStorage]:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
        return [tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device.type]

    def _free(self, key: int) -> None:
        self._bytes -= self._alive.pop(key)


def model_bytes(model: Model) -> int:
    """Of its parameters and buffers."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


class Trials:
    """Peak bytes, beyond the weights and their gradient, of work that leaves the model as it found it.

    Whatever would take more than `limit` bytes is cut short, and counts as infinite.
    """

    def __init__(self, task: Task[Any, Any], model: Model, dtype: torch.dtype, limit: float) -> None:
        self._task, self._model, self._dtype, self._limit = task, model, dtype, limit
        #: Of one sample's forward and backward pass, and whether any weight got no gradient, in the last whole trial.
        self.flops = 0.0
        self.has_unused = False
        self.training = cache(self._training)

    def _training(self, recomputation: str, samples: int) -> float:
        task, model = self._task, self._model
        task.set_recomputation(model, recomputation)
        batch, loss = task.largest_batch(samples), LossModule(task, model, model.device, self._dtype)
        others = self._others()
        buffers = [buffer.clone() for buffer in model.buffers()]
        parameters, reached = trainable(model).values(), set[int]()
        hooks = [p.register_post_accumulate_grad_hook(lambda p: reached.add(id(p))) for p in parameters]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)

        def take_pass() -> None:
            on_device = to_device(batch, model.device)  # which stays alive to the end, as in a real step
            loss(on_device)["loss"].backward()

        with true_float32(model.device, self._dtype):
            meter = self._measure(take_pass)
        for parameter, hook in zip(parameters, hooks, strict=True):
            parameter.grad = None
            hook.remove()
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        if meter is None:
            return math.inf
        self.flops, self.has_unused = meter.flops / samples, len(reached) < len(parameters)
        return others + _MARGIN * meter.peak

    def validation(self) -> float:
        """Of scoring the first validation item, and drawing a preview."""
        task, model = self._task, self._model

        def validate() -> None:
            with torch.no_grad(), autocast(model.device, self._dtype), TemporaryDirectory() as scratch:
                task.validate(model, 0)
                task.preview(model, Path(scratch, "preview.png"))

        others = self._others()
        model.eval()
        meter = self._measure(validate)
        model.train()
        return math.inf if meter is None else others + _MARGIN * meter.peak

    def _others(self) -> int:
        """The bytes on a GPU besides the weights and their EMA, such as tables that a fit has cached."""
        if self._model.device.type != "cuda":
            return 0
        copies = 2 if self._task.recipe.train.ema else 1
        return max(0, torch.cuda.memory_allocated(self._model.device) - copies * model_bytes(self._model))

    def _measure(self, work: Callable[[], object]) -> _Meter | None:
        meter = _Meter(self._model.device, self._limit / _MARGIN)
        try:
            with meter:
                work()
            return meter
        except (_OverLimit, torch.OutOfMemoryError):
            pass
        gc.collect()  # a pass that was cut short leaves its tensors in reference cycles
        return None
