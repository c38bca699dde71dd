"""Integrators of dx/dt = v, dv/dt = a(x, v, t) from 0 to T. Each takes any callable, and returns x(T)."""

from collections.abc import Callable

import torch
from torch import Tensor

#: a(x, v, t).
Field = Callable[[Tensor, Tensor, float], Tensor]


def euler(field: Field, x: Tensor, v: Tensor, duration: float, steps: int) -> Tensor:
    """First order; one call a step."""
    h = duration / steps
    for step in range(steps):
        x, v = x + h * v, v + h * field(x, v, step * h)
    return x


def taylor2(field: Field, x: Tensor, v: Tensor, duration: float, steps: int) -> Tensor:
    """Euler with x += h·v + h²a/2. It is still first order, since v is."""
    h = duration / steps
    for step in range(steps):
        a = field(x, v, step * h)
        x, v = x + h * v + h**2 / 2 * a, v + h * a
    return x


def _trapezoid(field: Field, x: Tensor, v: Tensor, duration: float, steps: int, at_new_x: bool) -> Tensor:
    h = duration / steps
    for step in range(steps):
        a = field(x, v, step * h)
        coasted = x + h * v
        x = coasted + h**2 / 2 * a
        v = v + h / 2 * (a + field(x if at_new_x else coasted, v + h * a, (step + 1) * h))
    return x


def heun(field: Field, x: Tensor, v: Tensor, duration: float, steps: int) -> Tensor:
    """Second order; two calls a step."""
    return _trapezoid(field, x, v, duration, steps, at_new_x=False)


def verlet(field: Field, x: Tensor, v: Tensor, duration: float, steps: int) -> Tensor:
    """Velocity Verlet, with a evaluated again at the new x and v + h·a. Second order; two calls a step."""
    return _trapezoid(field, x, v, duration, steps, at_new_x=True)


def multistep(field: Field, x: Tensor, v: Tensor, duration: float, steps: int) -> Tensor:
    """Third order, with one call a step.

    A line through the last two accelerations predicts the next state. The call there gives a third acceleration, and
    the parabola through all three corrects the state. That call also serves the next step.
    """
    h = duration / steps
    a = before = field(x, v, 0.0)
    for step in range(1, steps + 1):
        slope = a - before
        x, v = x + h * v + h**2 * (a / 2 + slope / 6), v + h * (a + slope / 2)
        if step < steps:
            before, a = a, field(x, v, step * h)
            surprise = a - before - slope
            to_x, to_v = (1 / 6, 1 / 2) if step == 1 else (1 / 8, 5 / 12)  # at first there is only a line
            x, v = x + h**2 * to_x * surprise, v + h * to_v * surprise
    return x


def dopri5(field: Field, x: Tensor, v: Tensor, duration: float, tolerance: float) -> Tensor:
    """Adaptive. The whole batch shares its steps, so a sample depends on the batch that it is in."""
    from torchdiffeq import odeint

    def derivative(t: Tensor, state: Tensor) -> Tensor:
        return torch.stack([state[1], field(state[0], state[1], min(t.item(), duration))])

    ends = x.new_tensor([0, duration])
    options = {"step_t": ends[1:]}  # a step ends at T, beyond which the field is untrained
    states = odeint(derivative, torch.stack([x, v]), ends, rtol=tolerance, atol=tolerance, options=options)
    return states[-1, 0]


FIXED_STEP = {sampler.__name__: sampler for sampler in (euler, taylor2, heun, verlet, multistep)}
