"""VTV-FM's objective written literally, and first-order OT flow matching as the yardstick."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def bridge(x0, v0, x1, v1, t, T):
    gap = x1 - x0
    alpha, beta = (T * (v0 + v1) - 2 * gap) / T**3, (3 * gap - T * (2 * v0 + v1)) / T**2
    return x0 + v0 * t + beta * t**2 + alpha * t**3, v0 + 2 * beta * t + 3 * alpha * t**2, 2 * beta + 6 * alpha * t


def losses(field, batch, T, h):
    """Each term from passes of its own; the residuals from the states; the probe on the whole batch."""
    x0, v0, x1, t, label = (batch.get(key) for key in ("x0", "v0", "x1", "t", "label"))
    v1 = batch.get("v1", 3 * (x1 - x0) / (2 * T) - v0 / 2)

    def state(t):
        return bridge(x0, v0, x1, v1, t.view(-1, *[1] * (x0.ndim - 1)), T)

    x, v, a = state(t)
    found = {"acc": (field(x, v, t, label) - a).square().mean()}
    early = torch.where(t + h <= T, t, t - h)
    (xa, va, _), (xb, vb, _) = state(early), state(early + h)
    first, second = field(xa, va, early, label), field(xb, vb, early + h, label)
    found["va"] = ((vb - va) / h - (first + second) / 2).square().mean()
    found["xv"] = (2 * (xb - xa - h * va) / h**2 - (2 * first + second) / 3).square().mean()
    v = v.requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        output = field(x, v, t, label)
    if "probe" in batch:
        divergence = (
            (torch.autograd.grad((output * batch["probe"]).sum(), v, create_graph=True)[0] * batch["probe"])
            .flatten(1)
            .sum(1)
        )
    else:
        divergence = sum(
            torch.autograd.grad(output[:, i].sum(), v, create_graph=True)[0][:, i] for i in range(v.shape[1])
        )
    found["adm"] = ((T - t) / v[0].numel() * divergence + (4 if "v1" in batch else 3)).square().mean()
    return found


def train_first_order(net, points, train, pair, seed=0):
    """Minibatch OT flow matching on standardised points, with the recipe's optimiser, schedule and EMA.

    `pair(sources, targets, uniform)` gives each source's partner.
    """
    random, optimizer = np.random.default_rng(seed), torch.optim.Adam(net.parameters(), fused=True)
    average = torch.optim.swa_utils.AveragedModel(
        net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(train.ema)
    )
    for step in range(train.steps):
        x0, x1 = (
            random.standard_normal((train.batch, points.shape[1]), np.float32),
            points[random.integers(len(points), size=train.batch)],
        )
        x0, x1 = torch.from_numpy(x0), torch.from_numpy(x1[pair(x0, x1, random.random(train.batch))])
        t = torch.from_numpy(random.random(train.batch, np.float32))
        optimizer.zero_grad()
        (net(x0 + t[:, None] * (x1 - x0), 16 * t) - (x1 - x0)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), train.clip)
        optimizer.param_groups[0]["lr"] = train.lr_at(step, train.steps)
        optimizer.step()
        average.update_parameters(net)
    return average.module


@torch.no_grad()
def sample_first_order(net, x, calls):
    """The midpoint rule."""
    h = 2 / calls
    for step in range(calls // 2):
        t = torch.full((len(x),), 16 * step * h)
        x = x + h * net(x + h / 2 * net(x, t), t + 8 * h)
    return x
