"""The refiner written literally from the paper: the oracle for correctness and the baseline for speed.

Float32, the default memory layout, every block recomputed, stock AdamW and a per-tensor EMA.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class PlainBlock(nn.Module):
    def __init__(self, a, b, embedding):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(1, a), nn.Conv3d(a, b, 3, padding=1)
        self.cond_emb = nn.Linear(embedding, b)
        self.norm2, self.conv2 = nn.GroupNorm(1, b), zeroed(nn.Conv3d(b, b, 3, padding=1))
        self.shortcut = nn.Conv3d(a, b, 1) if a != b else nn.Identity()

    def body(self, x, e):
        h = self.conv1(F.gelu(self.norm1(x))) + self.cond_emb(e)[:, :, None, None, None]
        return self.conv2(F.gelu(self.norm2(h))) + self.shortcut(x)

    def forward(self, x, e):
        return checkpoint(self.body, x, e, use_reentrant=False) if torch.is_grad_enabled() else self.body(x, e)


class PlainNet(nn.Module):
    def __init__(self, width=64, multipliers=(1, 2, 2, 4), channels=20):
        super().__init__()
        self.width, e = width, 4 * width
        widths = [width * m for m in multipliers]
        above = [width, *widths[:-1]]
        self.time_embed = nn.Sequential(nn.Linear(width, e), nn.GELU(), nn.Linear(e, e))
        self.image_proj = nn.Conv3d(2 * channels, width, 3, padding=1)
        self.down_blocks = nn.ModuleList(
            nn.ModuleList([PlainBlock(a, w, e), PlainBlock(w, w, e)]) for a, w in zip(above, widths, strict=True)
        )
        self.downsamples = nn.ModuleList(nn.Conv3d(w, w, 3, 2, 1) for w in widths[:-1])
        self.middle = nn.ModuleList(PlainBlock(widths[-1], widths[-1], e) for _ in range(2))
        below = [*widths[1:], widths[-1]]
        self.upsamples = nn.ModuleList(nn.ConvTranspose3d(w, w, 4, 2, 1) for w in widths[:0:-1])
        self.up_blocks = nn.ModuleList(
            nn.ModuleList([PlainBlock(b + w, w, e), PlainBlock(2 * w, w, e), PlainBlock(w + a, w, e)])
            for a, w, b in reversed(list(zip(above, widths, below, strict=True)))
        )
        self.final_norm = nn.GroupNorm(1, widths[0])
        self.final_conv = zeroed(nn.Conv3d(widths[0], channels, 3, padding=1))

    def forward(self, estimate, history, s):
        half = self.width // 2
        angles = s[:, None] * torch.tensor([10000 ** (-i / half) for i in range(half)], device=s.device)
        e = self.time_embed(torch.cat([angles.cos(), angles.sin()], 1))
        skips = [self.image_proj(torch.cat([estimate, history], 1))]
        for level, blocks in enumerate(self.down_blocks):
            for block in blocks:
                skips.append(block(skips[-1], e))
            if level < len(self.downsamples):
                skips.append(self.downsamples[level](skips[-1]))
        h = self.middle[1](self.middle[0](skips[-1], e), e)
        for level, blocks in enumerate(self.up_blocks):
            if level > 0:
                h = self.upsamples[level - 1](h)
            for block in blocks:
                skip = skips.pop()
                if h.shape[2:] != skip.shape[2:]:
                    h = F.interpolate(h, size=skip.shape[2:], mode="trilinear")
                h = block(torch.cat([h, skip], 1), e)
        return self.final_conv(F.gelu(self.final_norm(h)))


def loss(net, history, target, k, sigmas, tau, noise):
    s = torch.full((len(history),), 1000 * k / max(len(sigmas), 1), device=history.device)
    if k == 0:
        error = net(torch.zeros_like(target), history, s) - target
    else:
        error = net(target + (1 - tau) * sigmas[k - 1] * noise, history, s) + noise
    return error.square().mean((2, 3, 4)).sum(1).mean()


@torch.no_grad()
def forecast(net, history, sigmas, substeps, noises):
    ones = torch.ones(len(history), device=history.device)
    y = net(torch.zeros_like(history), history, 0 * ones)
    for k, (sigma, noise) in enumerate(zip(sigmas, noises, strict=True), 1):
        y = y + sigma * noise
        for _ in range(substeps):
            y = y + sigma / substeps * net(y, history, 1000 * k / len(sigmas) * ones)
    return y


class PlainTrainer:
    def __init__(self, net):
        self.net = net
        self.optimizer = torch.optim.AdamW(net.parameters(), 1e-4, weight_decay=1e-5)
        self.ema = {name: p.detach().clone() for name, p in net.named_parameters()}

    def step(self, *batch):
        self.optimizer.zero_grad()
        value = loss(self.net, *batch)
        value.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step()
        for name, p in self.net.named_parameters():
            self.ema[name] = 0.995 * self.ema[name] + 0.005 * p.detach()
        return value.item()


def ssim(a, b, periodic):
    """One channel of one frame, with all 343 taps. Windows wrap on periodic axes and stay inside on the others."""
    spread = max(a.max() - a.min(), b.max() - b.min())
    c1, c2 = (0.01 * spread) ** 2, (0.03 * spread) ** 2
    pad = [3 * wraps for wraps in reversed(periodic) for _ in range(2)]
    kernel = torch.ones(1, 1, 7, 7, 7, dtype=a.dtype) / 343

    def mean(x):
        return F.conv3d(F.pad(x[None, None], pad, mode="circular"), kernel)

    ma, mb = mean(a), mean(b)
    va, vb, cov = mean(a * a) - ma**2, mean(b * b) - mb**2, mean(a * b) - ma * mb
    return float(((2 * ma * mb + c1) * (2 * cov + c2) / ((ma**2 + mb**2 + c1) * (va + vb + c2))).mean())


def metrics(forecast, truth):
    """The paper's scores of one round, (time, 4, z, y, x), in a periodic box of side 2π."""
    n = truth.shape[-1]
    k = np.fft.fftfreq(n, 1 / n) * (np.arange(n) != n / 2)
    u = np.fft.fftn(forecast[:, :3].numpy(), axes=(2, 3, 4))
    div = 1j * (u[:, 0] * k + u[:, 1] * k[:, None] + u[:, 2] * k[:, None, None])
    div = np.abs(np.fft.ifftn(div, axes=(1, 2, 3)).real)
    energy = [float(x[:, :3].square().sum(1).mean() / 2) for x in (forecast, truth)]
    pairs = zip(forecast.flatten(0, 1), truth.flatten(0, 1), strict=True)
    return {
        "rmse": math.sqrt((forecast - truth).square().mean()),
        "mae": float((forecast - truth).abs().mean()),
        "rel_l2": math.sqrt((forecast - truth).square().sum() / truth.square().sum()),
        "ssim": np.mean([ssim(a, b, [True] * 3) for a, b in pairs]),
        "div_max": div.max((1, 2, 3)).mean(),
        "div_mean": div.mean(),
        "dE_pct": 100 * (energy[0] - energy[1]) / energy[1],
    }
