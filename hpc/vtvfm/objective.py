"""L = L_acc + λ_va·L_va + λ_xv·L_xv + λ_adm·L_adm."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hpc.engine.task import Batch
from hpc.vtvfm.bridge import Hermite, divergence_target
from hpc.vtvfm.config import LossTerms

#: a(x, v, t, label).
Field = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def terms(field: Field, batch: Batch, objective: LossTerms, duration: float) -> dict[str, Tensor]:
    """The loss and its terms, each a mean over the batch. A term with no weight is not computed.

    The batch holds the ends `x0`, `v0` and `x1`, each (batch, channel, *space), the times `t`, and as they apply `v1`
    and `label`. L_adm takes the rows in the slice `probed`, each with the weight `probe_weight`. Those two are plain
    Python values, so that nothing waits for a GPU. `probe` holds ±1 for each value, unless the divergence is exact.
    """
    weights, t, label = objective.weights(), batch["t"], batch.get("label")
    path = Hermite.between(batch["x0"], batch["v0"], batch["x1"], batch.get("v1"), duration)
    column = (-1, *[1] * (batch["x0"].ndim - 1))
    x, v, a = path.at(t.view(column))
    if "va" in weights or "xv" in weights:
        # † The second state lies h later, or h earlier near the end, so that t itself stays uniform.
        h = objective.gap * duration
        ahead = t + h <= duration
        other = torch.where(ahead, t + h, t - h)
        pairs = zip((x, v, a, t), (*path.at(other.view(column)), other), strict=True)
        both_x, both_v, both_a, both_t = (torch.cat(pair) for pair in pairs)
        both = field(both_x, both_v, both_t, None if label is None else label.repeat(2)) - both_a
        error, second = both.chunk(2)
        # On a cubic the residuals are exactly these sums of errors; subtracting states would lose the digits.
        earlier = torch.where(ahead.view(column), error, second)
        found = {"va": (error + second).square().mean() / 4, "xv": (earlier + error + second).square().mean() / 9}
    else:
        error, found = field(x, v, t, label) - a, {}
    found["acc"] = error.square().mean()
    if "adm" in weights:
        found["adm"] = x.new_zeros(())
        if len(t[rows := batch["probed"]]):
            probe = batch["probe"][rows] if "probe" in batch else None
            trace = mean_divergence(field, x[rows], v[rows], t[rows], None if label is None else label[rows], probe)
            residual = (duration - t[rows]) * trace - divergence_target("v1" in batch)
            found["adm"] = batch["probe_weight"] * residual.square().sum() / len(t)
    return {"loss": found["acc"] + sum(weight * found[name] for name, weight in weights.items()), **found}


def mean_divergence(
    field: Field, x: Tensor, v: Tensor, t: Tensor, label: Tensor | None, probe: Tensor | None
) -> Tensor:
    """div_v a / d for each sample: from a Hutchinson probe of ±1, or exactly if there is none."""
    v = v.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
        a = field(x, v, t, label)
    probes = [probe] if probe is not None else [axis.expand_as(v) for axis in torch.eye(v.shape[1], device=v.device)]
    products = [torch.autograd.grad(a, v, direction, create_graph=True)[0] * direction for direction in probes]
    return torch.stack(products).sum(0).flatten(1).mean(1)
