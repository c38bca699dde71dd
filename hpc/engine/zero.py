"""The DeepSpeed back end: ZeRO stages 1 and 2.

DeepSpeed holds float32 weights and shards the optimiser. Precision, clipping and the dropping of bad steps remain the
engine's, through a hook on the optimiser that DeepSpeed calls, so both back ends do the same arithmetic.
"""

import logging
import math
import os
import sys
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor

from datastore import InputError
from hpc.engine.backend import Objective, Verdict, make_optimizer, moment_names, squared_norm, start_state, trainable
from hpc.engine.batching import Batching
from hpc.engine.config import Recipe
from hpc.engine.process_group import ProcessGroup
from hpc.engine.task import Batch, Weights

_BUCKET_VALUES = 1 << 24


def _import(ranks: ProcessGroup) -> Any:
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    os.environ["LOCAL_RANK"] = str(ranks.device.index or 0)
    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(ranks.rank), str(ranks.size)
    with redirect_stdout(sys.stderr):  # its logger binds to standard output, which is for results
        import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # Training does not need this operator, whose build takes a minute and leaves a stale lock if it is killed.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Zero:
    def __init__(self, objective: Objective, recipe: Recipe, ranks: ProcessGroup, batching: Batching) -> None:
        self._train, self._ranks, self._parameters = recipe.train, ranks, trainable(objective.model)
        for name, parameter in self._parameters.items():
            if parameter.is_complex():
                raise InputError(f"DeepSpeed cannot train the complex parameter {name}; use engine.backend=ddp")
            parameter.data = parameter.data.flatten().view(parameter.shape)  # DeepSpeed takes only standard strides
        self._deepspeed = _import(ranks)
        self._optimizer = make_optimizer(self._parameters.values(), recipe.train)
        bucket = min(_BUCKET_VALUES, 8 * ranks.size * sum(p.numel() for p in self._parameters.values()))
        config = {
            "train_micro_batch_size_per_gpu": batching.micro_batch,
            "gradient_accumulation_steps": batching.accumulation,
            "gradient_clipping": 0.0,  # DeepSpeed's default is 1
            "zero_optimization": {"stage": recipe.engine.zero, "reduce_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,
        }
        with redirect_stdout(sys.stderr):
            self._engine = self._deepspeed.initialize(model=objective, optimizer=self._optimizer, config=config)[0]
        self._verdict: Verdict | None = None
        self._optimizer.register_step_pre_hook(self._judge)
        start_state(self._optimizer, recipe.train)
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()  # lets whole moments be read and set by parameter

    def accumulate(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        terms = self._engine(batch)
        self._engine.backward(terms["loss"] * weight, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # which only counts the pass
        return terms

    def update(self, lr: float, verdict: Verdict) -> None:
        self._optimizer.param_groups[0]["lr"] = lr
        self._verdict = verdict
        self._engine.step()
        if self._verdict is not None:  # DeepSpeed met a non-finite norm first, and dropped the step on every rank
            verdict(math.nan)

    def _judge(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        assert self._verdict is not None
        (shard,) = optimizer.param_groups[0]["params"]
        factor = self._verdict(self._ranks.sum([squared_norm([shard.grad])])[0] ** 0.5)
        self._verdict = None
        if factor is None:
            shard.grad = None
        elif factor != 1:
            shard.grad.mul_(factor)

    def moments(self) -> Weights:
        gather, moments = self._deepspeed.utils.safe_get_full_optimizer_state, {}
        for name, parameter in self._parameters.items():
            for key in moment_names(self._train):
                whole = gather(parameter, key)
                if self._ranks.leader:
                    moments[f"{name}/{key}"] = whole
        return moments

    def restore(self, moments: Weights, updates: int) -> None:
        start_state(self._optimizer, self._train, updates)
        for name, parameter in self._parameters.items():
            for key in moment_names(self._train):
                whole = moments[f"{name}/{key}"].to(parameter.device)
                self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
