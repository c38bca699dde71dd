"""One window in, the next out. Windows are (batch, time, row, column, 2), holding the velocity along x and y."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nets.fno import FNO
from ..nets.unet import UNet
from .windows import CellStatistics, filled, magnitude, measured, time_mean

#: RealPDE's masks come and go in patches that last; this many frames tell whether one is here now.
RECENT_FRAMES = 4
#: The planes that `_steady_inputs` gives.
_STEADY_PLANES = 12
#: Floors, as shares of the flow's speed: of a cell's spread (about PIV's noise), of the spread that its energy stands
#: for, and of the spread of a forecast that is scaled up to that energy.
_SPREAD_FLOOR, _ENERGY_FLOOR, _FORECAST_FLOOR = 0.02, 0.01, 0.003
#: The speed of a window without any measurement, in working units. It keeps logarithms finite.
_LEAST_SPEED = 1e-9
#: The logit that a cell will be measured is 2·output + 8·share - 3. Untrained, that is 0.99 for a cell which always
#: has been, and 0.05 for one which never has.
_OUTPUT_GAIN, _SHARE_GAIN, _MASK_LOGIT = 2, 8, -3
#: The logarithm of the energy to add to the best guess, over the cell's own: 5% untrained, and at most 55 times.
_FIRST_LOG_ENERGY, _MOST_LOG_ENERGY = -3, 4


@dataclass(frozen=True)
class Architecture:
    """The `model` section of a recipe, and the units that the weights were trained in."""

    kind: str
    window: int
    width: int
    modes: Sequence[int]
    layers: int
    hidden: int
    heads: int
    multipliers: Sequence[int]
    memory: int
    #: Whether each component has its own origin and unit. If not, zero stays zero and both share a unit.
    standardised: bool


class Units(NamedTuple):
    """Working units, in which the training data is of order 1: (physical - origin) / unit. Both are (2,)."""

    origin: Tensor
    unit: Tensor
    standardised: bool

    def working(self, window: Tensor) -> Tensor:
        """From physical units. A cell that lacks one component lacks both, and a moved origin makes zeros missing."""
        size = magnitude(window).clamp(max=1)
        one_or_nan = size / size if self.standardised else 0 * size + 1
        origin, unit = self._along_a_row(window)
        return (window - origin) / unit * one_or_nan

    def physical(self, window: Tensor) -> Tensor:
        """From working units."""
        origin, unit = self._along_a_row(window)
        return torch.addcmul(origin, window, unit)

    def _along_a_row(self, window: Tensor) -> tuple[Tensor, Tensor]:
        """The origin and the unit for each column. Broadcasting over an axis of two is slow on a CPU."""
        return self.origin.repeat(window.shape[-2], 1), self.unit.repeat(window.shape[-2], 1)


class Predictor(nn.Module):
    """The network, with the scaling of its inputs and outputs. Everything that it takes and gives is in `units()`."""

    #: In physical units. Rows: the input's mean and standard deviation, then the target's. Columns: u, v.
    statistics: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.register_buffer("statistics", torch.tensor([[0.0, 0.0], [1.0, 1.0], [0.0, 0.0], [1.0, 1.0]]))
        self.net: FNO | UNet
        if a.kind == "fno":  # the organisers' third channel is a pressure of zero
            self.net = FNO(3, 3, 3, width=a.width, modes=a.modes, layers=a.layers, hidden=a.hidden, heads=a.heads)
        else:  # out come each cell's energy in u and v, and for each frame u, v and whether it will be measured
            inputs, outputs = 2 * a.window + _STEADY_PLANES, 2 + 3 * a.window
            self.net = UNet(inputs, outputs, 2, width=a.width, multipliers=a.multipliers, blocks=1)

    def units(self) -> Units:
        """The working units, from the training statistics."""
        mean, std = self.statistics[:2]
        if self.architecture.standardised:
            return Units(mean, std, True)
        return Units(torch.zeros_like(mean), self.statistics[:2].norm().expand(2), False)

    def last_layer(self) -> nn.Module:
        """The layer that gives the output."""
        return self.net.heads if isinstance(self.net, FNO) else self.net.final_conv

    def forward(self, window: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast, and the centre: the best guess at each value should it be measured. Both are like `window`.

        `past` is the `cell_sums` of the latest windows, this one included: (batch, row, column, 6).
        """
        if isinstance(self.net, UNet):
            return self._compact(window, CellStatistics.of(past[:, None]))
        forecast = self._fno(window)
        return forecast, forecast

    def _fno(self, window: Tensor) -> Tensor:
        origin, unit, _ = self.units()
        (mean, target_mean), (std, target_std) = (self.statistics[::2] - origin) / unit, self.statistics[1::2] / unit
        standard = (filled(window, filled(time_mean(window), mean)) - mean) / std
        output = self.net(F.pad(standard, (0, 1)).movedim(-1, 1)).movedim(1, -1)
        return output[..., :2] * target_std + target_mean

    def _compact(self, window: Tensor, cells: CellStatistics) -> tuple[Tensor, Tensor]:
        """Each cell's running mean and spread are the inputs' and outputs' scale, so no regime is foreign to it."""
        speed = (cells.mean.square() + cells.variance).mean((2, 3, 4), keepdim=True).sqrt() + _LEAST_SPEED
        std = (cells.variance + (_SPREAD_FLOOR * speed).square()).sqrt()
        energy = cells.raw_variance + (_ENERGY_FLOOR * speed).square()
        valid = measured(window)
        moving = ((window.nan_to_num(0.0) - cells.mean) / std * valid).permute(0, 2, 3, 1, 4).flatten(3)
        steady = _steady_inputs(cells, valid, speed=speed, std=std, energy=energy)
        output = self.net(torch.cat([moving, steady[:, 0]], -1).movedim(-1, 1)).movedim(1, -1)

        frames = output[..., 2:].unflatten(-1, (-1, 3)).movedim(3, 1)
        centre = cells.mean + std * frames[..., :2]
        expected = centre * torch.sigmoid(_OUTPUT_GAIN * frames[..., 2:] + _SHARE_GAIN * cells.share + _MASK_LOGIT)
        # The best guess is calmer than any real flow, so its fluctuations are scaled up to the energy that is wanted.
        log_energy = (_OUTPUT_GAIN * output[:, None, ..., :2] + _FIRST_LOG_ENERGY).clamp(max=_MOST_LOG_ENERGY)
        level = expected.mean(1, keepdim=True)
        swing = expected - level
        own_energy = swing.square().mean(1, keepdim=True) + (_FORECAST_FLOOR * speed).square()
        return level + swing * (1 + energy * log_energy.exp() / own_energy).sqrt(), centre


def _steady_inputs(cells: CellStatistics, valid: Tensor, *, speed: Tensor, std: Tensor, energy: Tensor) -> Tensor:
    """What the compact network is told besides the frames: (batch, 1, row, column, 12), each roughly centred on 0."""
    planes = [
        cells.mean / speed,
        (std / speed).log() + 2,  # a wake fluctuates by about e⁻² of its speed
        valid[:, -1:],
        valid[:, -RECENT_FRAMES:].mean(1, keepdim=True),
        valid.mean(1, keepdim=True),
        cells.share,
        speed.log().expand_as(cells.share),
        (cells.frames / valid.shape[1]).log() - 1,  # the windows seen: from 1 to about e²
        (energy / std.square()).log(),
    ]
    return torch.cat(planes, -1)
