"""The time step that the spectral solvers share."""

from collections.abc import Callable

import torch
from torch import Tensor


def runge_kutta(modes: Tensor, nonlinear: Callable[[Tensor], Tensor], linear: Tensor, dt: float) -> Tensor:
    """One step of ∂û/∂t = linear·û + nonlinear(û): classical RK4, with the linear term integrated exactly."""
    half = torch.exp(0.5 * dt * linear)
    a, carried = nonlinear(modes).mul_(half), half * modes
    b = nonlinear(torch.add(carried, a, alpha=dt / 2))
    c = nonlinear(torch.add(carried, b, alpha=dt / 2))
    d = nonlinear(torch.add(carried, c, alpha=dt).mul_(half))
    return carried.add_(a, alpha=dt / 6).add_(b.add_(c), alpha=dt / 3).mul_(half).add_(d, alpha=dt / 6)
