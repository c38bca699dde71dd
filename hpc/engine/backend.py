"""What the loop needs from a way of sharing gradients, and the plain way: DDP."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpc.engine.config import Train
from hpc.engine.devices import autocast
from hpc.engine.process_group import ProcessGroup
from hpc.engine.task import Batch, Task, Weights

#: Given the norm of the whole gradient, gives the factor to multiply it by, or None to drop the update.
Verdict = Callable[[float], float | None]


class Objective(nn.Module):
    """The loss as a module. Wrappers handle several passes or a double backward only inside their `forward`."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._task, self._precision = model, task, (device, dtype)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with autocast(*self._precision):
            return self._task.loss(self.model, batch)


class Backend(Protocol):
    def accumulate(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        """Adds the gradient of weight × loss. After the `last` pass, gradients are averaged over the ranks."""

    def update(self, lr: float, verdict: Verdict) -> None:
        """Applies or drops the gradient, and clears it."""

    def moments(self) -> Weights:
        """The optimiser's state as whole tensors named <parameter>/<moment>. Every rank must call it."""

    def restore(self, moments: Weights, updates: int) -> None: ...


def make_optimizer(parameters: Iterable[nn.Parameter], train: Train) -> torch.optim.Optimizer:
    common: dict[str, Any] = {"lr": train.lr, "weight_decay": train.weight_decay, "fused": True}
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=train.momentum, **common)
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, betas=(train.momentum, train.beta2), **common)


def moment_names(train: Train) -> tuple[str, ...]:
    if train.optimizer == "sgd":
        return ("momentum_buffer",) if train.momentum else ()
    return ("exp_avg", "exp_avg_sq")


def start_state(optimizer: torch.optim.Optimizer, train: Train, updates: int = 0) -> None:
    """Gives the optimiser zero moments now instead of at its first step, so that there is always a state to move."""
    for parameter in optimizer.param_groups[0]["params"]:
        state = optimizer.state[parameter]
        state |= {name: torch.zeros_like(parameter) for name in moment_names(train) if name not in state}
        if train.optimizer != "sgd":
            state["step"] = torch.tensor(float(updates), device=parameter.device)


def squared_norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cpu:  # the CPU's float32 norm drifts by 1e-4 over millions of values; its sum does not
        # In pieces of about 4 MiB, since fresh memory for a large square costs more than the arithmetic.
        pieces = (piece for whole in gradients for piece in torch.atleast_1d(whole).chunk(1 + (whole.nbytes >> 22)))
        return torch.stack([piece.square().sum() for piece in pieces]).sum(dtype=torch.float64).item()
    return torch.stack(torch._foreach_norm(gradients)).double().square().sum().item()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class DataParallel:
    """torch's DDP; on one rank, the bare model."""

    def __init__(self, objective: Objective, train: Train, ranks: ProcessGroup) -> None:
        self._train, self._parameters = train, trainable(objective.model)
        self._wrapped: Any = objective
        if ranks.size > 1:
            # DDP regroups its buckets after one step, unless it is looking for unused parameters. Over three or more
            # ranks a sum's order depends on the grouping, so a resumed run would round unlike an unbroken one.
            self._wrapped = DistributedDataParallel(
                objective, gradient_as_bucket_view=True, find_unused_parameters=ranks.size > 2
            )
        self._optimizer = make_optimizer(self._parameters.values(), train)
        start_state(self._optimizer, train)

    def accumulate(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        with nullcontext() if last or isinstance(self._wrapped, Objective) else self._wrapped.no_sync():
            terms = self._wrapped(batch)
            (terms["loss"] * weight).backward()
        return terms

    def update(self, lr: float, verdict: Verdict) -> None:
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        factor = verdict(squared_norm(gradients) ** 0.5)
        if factor is not None:
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None

    def moments(self) -> Weights:
        state, keys = self._optimizer.state, moment_names(self._train)
        return {f"{name}/{key}": state[parameter][key] for name, parameter in self._parameters.items() for key in keys}

    def restore(self, moments: Weights, updates: int) -> None:
        start_state(self._optimizer, self._train, updates)
        for name, tensor in self.moments().items():
            tensor.copy_(moments[name])
