"""What the trainer needs from a way of sharing gradients, and the plain way: DDP."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpc.engine.config import Train
from hpc.engine.devices import autocast
from hpc.engine.model import Model
from hpc.engine.process_group import ProcessGroup
from hpc.engine.task import Batch, Task, Weights


class LossModule(nn.Module):
    """A task's loss as a module. Wrappers handle several passes or a double backward only inside their `forward`."""

    def __init__(self, task: Task[Any, Any], model: Model, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._task, self._device, self._dtype = model, task, device, dtype

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The terms of the loss, each a scalar."""
        with autocast(self._device, self._dtype):
            return self._task.loss(self.model, batch)


class Backend(Protocol):
    """Holds the gradient and the optimiser. A step is some `backward` calls, and then `update` or `discard`."""

    def backward(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        """Adds the gradient of weight × loss, and gives the loss's terms. The `last` pass averages over the ranks."""

    def squared_norm_share(self) -> Tensor:
        """A scalar on the device. Summed over the ranks, it is the squared norm of the whole gradient."""

    def update(self, lr: float, gradient_scale: float) -> None:
        """Multiplies the gradient by `gradient_scale`, applies it and clears it."""

    def discard(self) -> None:
        """Clears the gradient without applying it."""

    def optimizer_state(self) -> Weights:
        """Whole tensors named <parameter>/<key>. Every rank must call this, and rank 0 at least gets them."""

    def restore(self, optimizer_state: Weights, updates: int) -> None:
        """Takes back such a state, from any back end and number of ranks."""


def make_optimizer(parameters: Iterable[nn.Parameter], train: Train) -> torch.optim.Optimizer:
    """The recipe's optimiser; torch's fused one, which takes no complex weights, wherever it can be."""
    weights = list(parameters)
    fused = not any(weight.is_complex() for weight in weights)
    common: dict[str, Any] = {"lr": train.lr, "weight_decay": train.weight_decay, "fused": fused or None}
    if train.optimizer == "sgd":
        return torch.optim.SGD(weights, momentum=train.momentum, **common)
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(weights, betas=(train.momentum, train.beta2), **common)


def state_keys(train: Train) -> tuple[str, ...]:
    """The names of the tensors that the optimiser keeps for each parameter."""
    if train.optimizer == "sgd":
        return ("momentum_buffer",) if train.momentum else ()
    return ("exp_avg", "exp_avg_sq")


def start_state(optimizer: torch.optim.Optimizer, train: Train, updates: int = 0) -> None:
    """Gives the optimiser zero moments now instead of at its first step, so that there is always a state to move."""
    for parameter in optimizer.param_groups[0]["params"]:
        state = optimizer.state[parameter]
        state |= {key: torch.zeros_like(parameter) for key in state_keys(train) if key not in state}
        if train.optimizer != "sgd":
            state["step"] = torch.tensor(
                float(updates), device=parameter.device if optimizer.defaults["fused"] else "cpu"
            )


def squared_norm(gradients: list[Tensor]) -> Tensor:
    """The sum of all squared magnitudes, as a float64 scalar."""
    real = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in gradients]
    if real[0].is_cpu:  # the CPU's float32 norm drifts by 1e-4 over millions of values; its sum does not
        # In pieces of about 4 MiB, since fresh memory for a large square costs more than the arithmetic.
        pieces = (piece for whole in real for piece in torch.atleast_1d(whole).chunk(1 + (whole.nbytes >> 22)))
        return torch.stack([piece.square().sum() for piece in pieces]).sum(dtype=torch.float64)
    return torch.stack(torch._foreach_norm(real)).double().square().sum()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that are not frozen, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class DataParallel:
    """The back end of torch's DDP; on one rank, the bare model."""

    def __init__(self, loss: LossModule, train: Train, group: ProcessGroup, find_unused: bool) -> None:
        """`find_unused` says that some parameters may get no gradient."""
        self._train, self._group, self._parameters = train, group, trainable(loss.model)
        self._wrapped: Any = loss
        if group.size > 1:
            # DDP regroups its buckets after one step, unless it is looking for unused parameters. Over three or more
            # ranks a sum's order depends on the grouping, so a resumed run on CPUs would round unlike an unbroken one.
            same_buckets = group.size > 2 and group.device.type == "cpu"
            self._wrapped = DistributedDataParallel(
                loss, gradient_as_bucket_view=True, find_unused_parameters=find_unused or same_buckets
            )
        self._optimizer = make_optimizer(self._parameters.values(), train)
        start_state(self._optimizer, train)

    def backward(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        with nullcontext() if last or self._group.size == 1 else self._wrapped.no_sync():
            terms = self._wrapped(batch)
            (terms["loss"] * weight).backward()
        return terms

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def squared_norm_share(self) -> Tensor:
        if self._group.leader:  # every rank has the same gradient
            return squared_norm(self._gradients())
        return torch.zeros((), dtype=torch.float64, device=self._group.device)

    def update(self, lr: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_(self._gradients(), gradient_scale)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self.discard()

    def discard(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def optimizer_state(self) -> Weights:
        state, keys = self._optimizer.state, state_keys(self._train)
        return {f"{name}/{key}": state[parameter][key] for name, parameter in self._parameters.items() for key in keys}

    def restore(self, optimizer_state: Weights, updates: int) -> None:
        start_state(self._optimizer, self._train, updates)
        for name, tensor in self.optimizer_state().items():
            tensor.copy_(optimizer_state[name])
