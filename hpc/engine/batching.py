"""How the global batch is shared among ranks, and cut into passes that fit in memory."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from datastore import InputError
from hpc.engine.config import Recipe

GIB = 1 << 30


def share(items: range, part: int, parts: int) -> range:
    """One of `parts` consecutive pieces whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(len(items), parts)
    return items[part * size + min(part, extra) : (part + 1) * size + min(part + 1, extra)]


@dataclass(frozen=True)
class BatchPlan:
    """A step is `accumulation` passes on each of `ranks` ranks, each over at most `micro_batch` samples."""

    batch: int
    ranks: int
    accumulation: int
    micro_batch: int
    recompute: str
    #: The planned peak, and the limit, for one rank in bytes.
    memory: float
    budget: float

    def describe(self) -> str:
        """One line for the log."""
        return (
            f"global batch {self.batch} = {self.ranks} rank(s) × {self.accumulation} pass(es) × up to "
            f"{self.micro_batch} sample(s); recomputation: {self.recompute}; memory per rank: about "
            f"{self.memory / GIB:.1f} of {self.budget / GIB:.1f} GiB"
        )


@dataclass(frozen=True)
class MemoryNeeds:
    """What one rank needs, in bytes. Infinity stands for more than it has."""

    #: Always: the weights, their gradient, the optimiser's state and the EMA.
    fixed: float
    #: Beyond that, in a training pass, given the kind of recomputation and the number of samples.
    training: Callable[[str, int], float]
    #: Beyond that, in validation.
    validation: float
    #: The kinds of recomputation, from the quickest to the leanest.
    recomputations: Sequence[str]


def has_batch_norm(model: nn.Module) -> bool:
    """Whether a sample's gradient depends on the others in its pass."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def plan(recipe: Recipe, needs: MemoryNeeds, ranks: int, budget: float, whole: bool) -> BatchPlan:
    """The fewest passes that fit in `budget` bytes. If the batch must stay `whole`, that is one pass on one rank.

    Accumulation costs no arithmetic and recomputation does, so recomputation is the last resort.
    """
    train, wanted = recipe.train, recipe.engine.recompute
    if wanted != "auto" and wanted not in needs.recomputations:
        raise InputError(f"engine.recompute={wanted}: this model offers {', '.join(needs.recomputations)}")
    kinds = needs.recomputations if wanted == "auto" else [wanted]
    largest = math.ceil(train.batch / ranks)
    if train.micro_batch:
        sizes = [math.ceil(largest / math.ceil(largest / train.micro_batch))]
    else:
        sizes = sorted({math.ceil(largest / passes) for passes in range(1, largest + 1)}, reverse=True)
    if whole and (ranks > 1 or sizes[0] < largest):
        raise InputError(
            "this model trains with batch norm, so splitting its batch over ranks or passes would change the "
            "gradients. Train it on one rank, with a train.batch that fits in one pass."
        )
    if whole:
        sizes = sizes[:1]
    room = budget - needs.fixed
    for kind in kinds:
        if micro_batch := _largest_fitting(sizes, lambda size, kind=kind: needs.training(kind, size) <= room):  # type: ignore[misc]
            break
    else:
        raise InputError(
            f"a pass of {sizes[-1]} sample(s) needs {_amount(needs.fixed + needs.training(kinds[-1], sizes[-1]))}, and "
            f"each rank has {budget / GIB:.1f} GiB. Use a smaller model, crop or "
            f"{'train.batch' if whole else 'train.micro_batch'}, or fewer ranks per node; engine.memory_gb overrides "
            "the limit."
        )
    if needs.validation > room:
        raise InputError(
            f"validation needs {_amount(needs.fixed + needs.validation)}, and each rank has {budget / GIB:.1f} GiB. "
            "Use a smaller model or a store with a smaller grid, or set train.validate_every=0."
        )
    return BatchPlan(
        batch=train.batch,
        ranks=ranks,
        accumulation=math.ceil(largest / micro_batch),
        micro_batch=micro_batch,
        recompute=kind,
        memory=needs.fixed + max(needs.training(kind, micro_batch), needs.validation),
        budget=budget,
    )


def _largest_fitting(sizes: list[int], fits: Callable[[int], bool]) -> int | None:
    """The first of the falling `sizes` that fits. Asking may cost a trial pass, and usually the very first fits."""
    index = 0 if fits(sizes[0]) else bisect.bisect_left(sizes, True, lo=1, key=fits)
    return sizes[index] if index < len(sizes) else None


def _amount(size: float) -> str:
    return f"about {size / GIB:.1f} GiB" if math.isfinite(size) else "more than there is"
