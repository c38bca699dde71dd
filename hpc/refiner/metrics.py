"""The paper's scores of one round, as sums that can be merged over runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from datastore.physics.spectral import divergence, energy_spectrum

_WINDOW = 7


def _window_sums(x: Tensor, periodic: Sequence[bool]) -> Tensor:
    """Sums over 7³ windows of (..., z, y, x), in four additions per axis. An axis shorter than 7 is one window."""
    for dim, wraps in zip((-3, -2, -1), periodic, strict=True):
        if x.shape[dim] < _WINDOW:
            x = x.mean(dim, keepdim=True) * _WINDOW
            continue
        if wraps:
            x = torch.cat([x, x.narrow(dim, 0, _WINDOW - 1)], dim)
        n = x.shape[dim] - _WINDOW + 1
        pairs = x.narrow(dim, 0, n + 4) + x.narrow(dim, 1, n + 4)
        x = (pairs.narrow(dim, 0, n) + pairs.narrow(dim, 2, n)).add_(pairs.narrow(dim, 4, n)).add_(x.narrow(dim, 6, n))
    return x


def ssim(a: Tensor, b: Tensor, periodic: Sequence[bool]) -> float:
    """The structural similarity of two cubes: a uniform 7³ window, and population variances."""
    spread = max((high - low).item() for low, high in (torch.aminmax(a), torch.aminmax(b)))
    if spread == 0:
        return float(torch.equal(a, b))
    # With s = a + b and d = a - b: 2·cov = (var s - var d)/2 and var a + var b = (var s + var d)/2, and likewise for
    # the means. That is four windowed sums instead of five. Centring s keeps its variance from cancelling.
    centre = (a.mean() + b.mean()).item()
    s, d = (a + b).sub_(centre), a - b
    mean_s, mean_d, var_s, var_d = (_window_sums(x, periodic).div_(_WINDOW**3) for x in (s, d, s * s, d * d))
    var_s.addcmul_(mean_s, mean_s, value=-1).add_(2 * (0.03 * spread) ** 2)
    var_d.addcmul_(mean_d, mean_d, value=-1)
    mean_s.add_(centre).square_().add_(2 * (0.01 * spread) ** 2)
    mean_d.square_()
    return ((mean_s - mean_d).mul_(var_s - var_d).div_(mean_s.add_(mean_d).mul_(var_s.add_(var_d)))).mean().item()


def flow_sums(
    frames: Tensor, velocity: list[int], spacing: Sequence[float], periodic: Sequence[bool]
) -> dict[str, Any]:
    """Per frame of (time, channel, z, y, x): ½|u|², and the largest and mean |∇·u|."""
    if not velocity:
        return {}
    found: dict[str, Any] = {"energy": [], "div_max": [], "div_mean": []}
    for frame in frames:
        u = frame[velocity]
        size = divergence(u, spacing, periodic).abs_()
        for name, value in zip(found, (1.5 * u.square().mean(), size.max(), size.mean()), strict=True):
            found[name].append(value.item())
    return found


def error_sums(forecast: Tensor, truth: Tensor, periodic: Sequence[bool]) -> dict[str, list[float]]:
    """Per channel of (time, channel, z, y, x): the mean squared and absolute error, the truth's mean square, SSIM."""
    rows = []
    for a, b in zip(forecast.flatten(0, 1), truth.flatten(0, 1), strict=True):
        error = a - b
        rows.append(
            [error.square().mean().item(), error.abs_().mean().item(), b.square().mean().item(), ssim(a, b, periodic)]
        )
    means = torch.tensor(rows, dtype=torch.float64).unflatten(0, truth.shape[:2]).mean(0)
    return dict(zip(("mse", "mae", "square", "ssim"), means.T.tolist(), strict=True))


def spectrum(
    frame: Tensor, velocity: list[int], spacing: Sequence[float], periodic: Sequence[bool]
) -> list[list[float]]:
    """[k, E(k)] of one frame's velocity; of all its channels, if it has no velocity."""
    return [x.tolist() for x in energy_spectrum(frame[velocity] if velocity else frame, spacing, periodic)]
