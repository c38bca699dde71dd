"""The DeepSpeed back end: ZeRO stages 1 and 2.

DeepSpeed holds float32 weights and shards the optimiser. Precision, clipping and the dropping of bad steps remain the
trainer's, so both back ends do the same arithmetic.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from datastore import InputError
from hpc.engine.backend import LossModule, make_optimizer, squared_norm, start_state, state_keys, trainable
from hpc.engine.batching import BatchPlan
from hpc.engine.config import Recipe
from hpc.engine.process_group import ProcessGroup
from hpc.engine.task import Batch, Weights

_BUCKET_VALUES = 1 << 24


def check_real(model: nn.Module) -> None:
    """Refuses complex weights, whose imaginary parts DeepSpeed would lose."""
    for name, parameter in trainable(model).items():
        if parameter.is_complex():
            raise InputError(
                f"DeepSpeed cannot train the complex parameter {name}. Use engine.backend=ddp, or store it as real "
                "pairs and call torch.view_as_complex in forward."
            )


@contextmanager
def _launcher_variables(group: ProcessGroup) -> Iterator[None]:
    """The environment that DeepSpeed starts from, in which the local rank is the index of this rank's device.

    It insists that Open MPI's local rank is the same, though that differs where each task sees only its own GPU.
    """
    index = str(group.device.index or 0)
    variables = {"DS_ACCELERATOR": group.device.type, "RANK": str(group.rank), "WORLD_SIZE": str(group.size)}
    variables |= {"LOCAL_RANK": index, "OMPI_COMM_WORLD_LOCAL_RANK": index}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class Zero:
    """The back end of DeepSpeed's ZeRO, in which each rank keeps the optimiser's state for a share of the weights."""

    def __init__(self, loss: LossModule, recipe: Recipe, group: ProcessGroup, plan: BatchPlan) -> None:
        self._train, self._group, self._parameters = recipe.train, group, trainable(loss.model)
        for parameter in self._parameters.values():
            parameter.data = parameter.data.flatten().view(parameter.shape)  # DeepSpeed takes only standard strides
        self._optimizer = make_optimizer(self._parameters.values(), recipe.train)
        bucket = min(_BUCKET_VALUES, 8 * group.size * sum(p.numel() for p in self._parameters.values()))
        config = {
            "train_micro_batch_size_per_gpu": plan.micro_batch,
            "gradient_accumulation_steps": plan.accumulation,
            "gradient_clipping": 0.0,  # DeepSpeed's default is 1
            "zero_optimization": {"stage": recipe.engine.zero, "reduce_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,
        }
        # Its logger binds to standard output, which is for results.
        with _launcher_variables(group), redirect_stdout(sys.stderr):
            import deepspeed

            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
            # Some of the collectives that it calls are deprecated, which a user can do nothing about.
            warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor", FutureWarning)
            # Training does not need this operator, whose build takes a minute and leaves a stale lock if it is killed.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            self._engine = deepspeed.initialize(model=loss, optimizer=self._optimizer, config=config)[0]
        self._utils = deepspeed.utils
        #: For the coming step; None drops it.
        self._gradient_scale: float | None = None
        self._optimizer.register_step_pre_hook(self._scale_gradient)
        start_state(self._optimizer, recipe.train)
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()  # lets whole moments be read and set by parameter

    def backward(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        terms = self._engine(batch)
        self._engine.backward(terms["loss"] * weight, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # which only counts the pass
        return terms

    def squared_norm_share(self) -> Tensor:
        return squared_norm(self._engine.optimizer.averaged_gradients[0])

    def update(self, lr: float, gradient_scale: float) -> None:
        self._optimizer.param_groups[0]["lr"] = lr
        self._gradient_scale = gradient_scale
        self._engine.step()

    def discard(self) -> None:
        self._gradient_scale = None
        self._engine.step()

    def _scale_gradient(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Runs inside DeepSpeed's step, once this rank's share of the gradient is one flat tensor."""
        (shard,) = optimizer.param_groups[0]["params"]
        if self._gradient_scale is None:
            shard.grad = None
        elif self._gradient_scale != 1:
            shard.grad.mul_(self._gradient_scale)

    def optimizer_state(self) -> Weights:
        state = {}
        for name, parameter in self._parameters.items():
            for key in state_keys(self._train):
                whole = self._utils.safe_get_full_optimizer_state(parameter, key)
                if self._group.leader:
                    state[f"{name}/{key}"] = whole.cpu()  # the whole state has no room on a GPU
        return state

    def restore(self, optimizer_state: Weights, updates: int) -> None:
        start_state(self._optimizer, self._train, updates)
        for name, parameter in self._parameters.items():
            for key in state_keys(self._train):
                whole = optimizer_state[f"{name}/{key}"].to(parameter.device)
                self._utils.safe_set_full_optimizer_state(parameter, whole, key)
