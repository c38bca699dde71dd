"""The organisers' FNO and E033's adapter, written literally from their descriptions."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import correlate1d
from torch import nn


class Spectral(nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.modes = modes
        for corner in (1, 2, 3, 4):
            setattr(
                self, f"weights{corner}", nn.Parameter(torch.rand(width, width, *modes, dtype=torch.cfloat) / width**2)
            )

    def forward(self, x):
        spectrum, (t, r, c) = torch.fft.rfftn(x, dim=(2, 3, 4)), self.modes
        out = torch.zeros_like(spectrum)
        corners = [
            (slice(t), slice(r)),
            (slice(-t, None), slice(r)),
            (slice(t), slice(-r, None)),
            (slice(-t, None), slice(-r, None)),
        ]
        for corner, (time, row) in enumerate(corners, 1):
            out[:, :, time, row, :c] = torch.einsum(
                "bitrc,iotrc->botrc", spectrum[:, :, time, row, :c], getattr(self, f"weights{corner}")
            )
        return torch.fft.irfftn(out, s=x.shape[2:])


class PlainFNO(nn.Module):
    def __init__(self, width=64, modes=(4, 12, 16), heads=("fc2",)):
        super().__init__()
        self.fc0, self.fc1, self.names = nn.Linear(6, width), nn.Linear(width, 128), heads
        self.spectral_convs = nn.ModuleList(Spectral(width, modes) for _ in range(4))
        self.convs = nn.ModuleList(nn.Conv3d(width, width, 1) for _ in range(4))
        self.bns = nn.ModuleList(nn.BatchNorm3d(width) for _ in range(4))
        for name in heads:
            setattr(self, name, nn.Linear(128, 3))

    def forward(self, x):
        grid = torch.stack(
            torch.meshgrid(*(torch.linspace(0, 1, n, device=x.device) for n in x.shape[1:4]), indexing="ij"), -1
        )
        h = F.pad(self.fc0(torch.cat([x, grid.expand(len(x), *grid.shape)], -1)).permute(0, 4, 1, 2, 3), (0, 6) * 3)
        for layer in range(4):
            h = self.bns[layer](self.spectral_convs[layer](h) + self.convs[layer](h))
            h = F.gelu(h) if layer < 3 else h
        h = F.gelu(self.fc1(h[..., :-6, :-6, :-6].permute(0, 2, 3, 4, 1)))
        if len(self.names) == 1:
            return self.fc2(h)
        fluctuation = self.fc_fluct(h)
        return self.fc_mean(h).mean(1, keepdim=True) + fluctuation - fluctuation.mean(1, keepdim=True)


@torch.no_grad()
def e033(net, statistics, windows):
    """Yields (forecast, lower, upper) after each physical window of (time, row, column, u and v)."""
    mean, std, target_mean, target_std = np.array(statistics, np.float32)
    taps = np.array([np.exp(-2), 1, np.exp(-2)]) / (1 + 2 * np.exp(-2))
    raw = bias = variance = None
    for window in windows:
        if raw is not None:
            new_bias, new_variance = (window - raw).mean(0), window.var(0)
            bias = new_bias if bias is None else 0.9 * bias + 0.1 * new_bias
            variance = new_variance if variance is None else 0.9 * variance + 0.1 * new_variance
        standard = np.pad((window - mean) / std, [(0, 0)] * 3 + [(0, 1)])
        forecast = raw = (
            net(torch.from_numpy(standard)[None].to(net.fc0.weight.device))[0, ..., :2].cpu().numpy() * target_std
            + target_mean
        )
        if bias is not None:
            forecast = raw + bias
            ratio = np.sqrt(variance / (forecast.var(0) + 1e-12)).clip(0.2, 5)
            ratio = correlate1d(correlate1d(ratio, taps, 0, mode="mirror"), taps, 1, mode="mirror")
            forecast = forecast.mean(0) + ratio * (forecast - forecast.mean(0))
        reach = 0.020 * np.abs(forecast) + 0.140 * 0.0563870259
        yield forecast, forecast - reach, forecast + reach


def as_the_harness(model, statistics, windows):
    """Drives a submission over one trajectory, and yields (forecast, lower, upper) in physical units."""
    mean, std, target_mean, target_std = (
        F.pad(torch.tensor(row), (0, 1), value=i % 2) for i, row in enumerate(statistics)
    )
    model.reset_ttt_state()
    for index, window in enumerate(windows):
        window = F.pad(torch.from_numpy(window), (0, 1))[None]
        forecast, info = model.ttt_step((window - mean) / std, (window - target_mean) / target_std if index else None)
        yield [(x * target_std + target_mean)[0, ..., :2].numpy() for x in (forecast, info["lower"], info["upper"])]


def official_scores(forecast, lower, upper, truth):
    """Of (window, time, 32 rows, 64 columns, u and v)."""
    errors, reward = [], 0
    for f, low, high, y in zip(*(x.astype(np.float64) for x in (forecast, lower, upper, truth)), strict=True):
        probes = [(f[:, 8:25:2, column].mean(0), y[:, 8:25:2, column].mean(0)) for column in (13, 21, 29, 37)]
        pairs = [(f, y), (f.var(0).sum(-1) / 2, y.var(0).sum(-1) / 2), *probes]
        e1, e2, *columns = (np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-8) for a, b in pairs)
        errors.append([e1, e2, np.mean(columns)])
        accuracy = np.dot([0.5, 0.3, 0.2], 0.5 / (0.5 + np.array(errors[-1])))
        reward += (accuracy * ((low <= y) & (y <= high)) * np.exp(-(high - low) / 0.0563870259))[y != 0].sum()
    scores = dict(zip(("rel_l2", "tke", "mvpe"), 100 / (1 + 0.5 * np.mean(errors, 0)), strict=True))
    return scores | {"sps": 100 * reward / np.count_nonzero(truth)}
