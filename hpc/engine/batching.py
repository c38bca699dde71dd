"""How the global batch is shared among ranks and cut into passes that fit in memory."""

from dataclasses import dataclass

import torch
from torch import nn

from datastore import InputError
from hpc.engine.config import Recipe
from hpc.engine.task import Cost

GIB = 1 << 30
#: Weights, gradients, two Adam moments and the EMA; on a CPU a checkpoint's snapshot of four of them is there too.
_STATE_COPIES = {"cuda": 5, "cpu": 9}
_PROCESS_BYTES = GIB // 2


def share(items: range, part: int, parts: int) -> range:
    """One of `parts` consecutive pieces whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(len(items), parts)
    return items[part * size + min(part, extra) : (part + 1) * size + min(part + 1, extra)]


@dataclass(frozen=True)
class Batching:
    batch: int
    ranks: int
    accumulation: int
    micro_batch: int
    recompute: str
    #: The estimated peak, and the limit, for one rank in bytes.
    memory: float
    budget: float

    def describe(self) -> str:
        return (
            f"global batch {self.batch} = {self.ranks} rank(s) × {self.accumulation} pass(es) × up to "
            f"{self.micro_batch} sample(s); recomputation: {self.recompute}; memory per rank: about "
            f"{self.memory / GIB:.1f} of {self.budget / GIB:.1f} GiB"
        )


def plan(recipe: Recipe, model: nn.Module, cost: Cost, ranks: int, device: torch.device, budget: float) -> Batching:
    """Accumulation costs no arithmetic and recomputation does, so recomputation is the last resort."""
    train, wanted = recipe.train, recipe.engine.recompute
    if wanted != "auto" and wanted not in cost.memory:
        raise InputError(f"engine.recompute={wanted}: this model offers {', '.join(cost.memory)}")
    fixed = _PROCESS_BYTES + _STATE_COPIES[device.type] * sum(p.nbytes for p in model.parameters())
    largest = -(-train.batch // ranks)
    least = min(train.micro_batch or 1, largest)
    kinds = list(cost.memory) if wanted == "auto" else [wanted]
    recompute = next((kind for kind in kinds if fixed + least * cost.memory[kind] <= budget), None)
    if recompute is None:
        raise InputError(
            f"a pass of {least} sample(s) needs about {(fixed + least * cost.memory[kinds[-1]]) / GIB:.1f} GiB, and "
            f"each rank has {budget / GIB:.1f}. Use a smaller model.width, crop or train.micro_batch, or fewer ranks "
            "per node; engine.memory_gb overrides the limit."
        )
    fits = train.micro_batch or int((budget - fixed) / cost.memory[recompute])
    accumulation = -(-largest // min(fits, largest))
    micro = -(-largest // accumulation)
    if (ranks > 1 or accumulation > 1) and any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules()):
        raise InputError(
            "this model trains with batch norm, so splitting its batch over ranks or passes would change the "
            "gradients. Train it on one rank, with a train.batch that fits in one pass."
        )
    return Batching(train.batch, ranks, accumulation, micro, recompute, fixed + micro * cost.memory[recompute], budget)
