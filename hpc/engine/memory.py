"""What memory a rank has, and what a run needs of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from datastore import InputError
from hpc.engine import batching
from hpc.engine.backend import state_keys, trainable
from hpc.engine.batching import GIB, BatchPlan, MemoryNeeds
from hpc.engine.config import Recipe
from hpc.engine.model import Model
from hpc.engine.process_group import ProcessGroup
from hpc.engine.task import Task
from hpc.engine.trial import Trials, model_bytes

#: Shares of a node's memory and of a GPU's, unless engine.cache_gb and engine.memory_gb say otherwise. The rest of a
#: GPU is for CUDA's context, NCCL's buffers and cuDNN's workspace.
_CACHE_SHARE, _COMPUTE_SHARE, _GPU_SHARE = 0.25, 0.65, 0.88
#: Python, torch and its kernels' code, which on a CPU come out of the same memory as the tensors.
_PROCESS_BYTES = GIB // 2


@dataclass(frozen=True)
class Footprint:
    """How a run's steps fit a rank, and what was learned of the model in finding that out."""

    plan: BatchPlan
    #: Of one sample's forward and backward pass.
    flops: float
    #: Whether some weights get no gradient.
    has_unused: bool


def cache_bytes(recipe: Recipe, group: ProcessGroup) -> int:
    """This rank's share of its node's cache of frames."""
    asked = recipe.engine.cache_gb
    return int((group.node_memory * _CACHE_SHARE if asked is None else asked * GIB) / group.local_size)


def budget(recipe: Recipe, group: ProcessGroup) -> float:
    """The bytes that the poorest rank may compute in.

    It comes from total memory, not free memory, so that the same machine always cuts a batch in the same way.
    """
    if recipe.engine.memory_gb:
        return recipe.engine.memory_gb * GIB
    if group.device.type == "cuda":
        return min(group.allgather(_GPU_SHARE * torch.cuda.get_device_properties(group.device).total_memory))
    return min(group.allgather(_COMPUTE_SHARE * group.node_memory / group.local_size))


@contextmanager
def weights_within(limit: float) -> Iterator[None]:
    """Refuses a model, while it is being built, as soon as its weights and their gradient exceed `limit` bytes.

    A module registers a weight before it fills it, so the memory of one that is far too large is never touched.
    """
    refusal = f"the model's weights do not fit, and each rank has {limit / GIB:.1f} GiB. Use a smaller model."
    sizes: dict[int, int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        if parameter is None or isinstance(parameter, nn.UninitializedParameter) or id(parameter) in sizes:
            return
        sizes[id(parameter)] = parameter.nbytes
        total += parameter.nbytes
        if 2 * total > limit:
            raise InputError(refusal)

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" in str(error) or "size calculation overflowed" in str(error):
            raise InputError(refusal) from error
        raise
    finally:
        hook.remove()


def _fixed_bytes(recipe: Recipe, model: Model, group: ProcessGroup) -> float:
    trained = sum(parameter.nbytes for parameter in trainable(model).values())
    saved = (2 if recipe.train.ema else 1) * model_bytes(model) + len(state_keys(recipe.train)) * trained
    fixed: float = saved + trained  # the gradient
    if recipe.engine.backend == "deepspeed":
        fixed += 2 * trained / group.size  # its own copy of a share of the weights, and of their gradient
    if any(parameter.is_complex() for parameter in model.parameters()):
        fixed += trained  # the optimiser is not fused, and makes a temporary
    if group.device.type == "cpu":
        fixed += _PROCESS_BYTES + saved  # a checkpoint's snapshot is in the same memory
    return fixed


def fit(task: Task[Any, Any], model: Model, dtype: torch.dtype, group: ProcessGroup, limit: float) -> Footprint:
    """Plans a step within `limit` bytes a rank, and sets the model's recomputation. Every rank calls this."""
    recipe = task.recipe
    fixed = _fixed_bytes(recipe, model, group)
    validates = task.validations > 0 and recipe.train.validate_every != 0
    cost = task.estimate(model, dtype.itemsize) if group.device.type == "cpu" else None
    trials = Trials(task, model, dtype, limit - fixed)

    def training(recomputation: str, samples: int) -> float:
        if cost:
            return samples * cost.memory[recomputation]
        return max(group.allgather(trials.training(recomputation, samples)))

    validation = 0.0
    if validates:
        validation = cost.validation if cost else max(group.allgather(trials.validation()))
    needs = MemoryNeeds(fixed, training, validation, task.recomputations)
    plan = batching.plan(recipe, needs, group.size, limit, whole=batching.has_batch_norm(model))
    task.set_recomputation(model, plan.recompute)
    if group.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(group.device)
    return Footprint(plan, cost.flops if cost else trials.flops, trials.has_unused)
