"""The mirror image of a flow, with its rows reversed, and whether the training data could be told from it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc.streaming.windows import TINY, measured

#: Statistics are compared in this many blocks along each axis: few enough to average out noise, and even.
_BLOCKS = 4
#: A statistic may differ from its mirror image by this many standard errors...
_STANDARD_ERRORS = 4
#: ...but in units of the fluctuations, a difference below the first never matters and one above the second always does.
_HARMLESS, _TOO_LARGE = 0.1, 0.5


def mirrored(frames: Tensor) -> Tensor:
    """(..., row, column, 2) in working units, upside down."""
    u, v = frames.flip(-3).unbind(-1)
    return torch.stack([u, -v], -1)


def is_symmetric(windows: Tensor) -> bool:
    """Whether (window, time, row, column, 2), in working units, has the statistics of its mirror image."""
    if len(windows) < 2:
        return False
    both = torch.stack([windows, mirrored(windows)])
    valid = measured(both)
    values = both.masked_fill(valid == 0, torch.nan)
    mean = values.nanmean((0, 1, 2), keepdim=True)
    size = (values - mean).square().nanmean((0, 1, 2, 3, 4)).sqrt()
    swing = ((values - mean) / (size + TINY)).nan_to_num(0.0)
    # Patterns that drift across the rows look the same in any one frame, so neighbouring frames are compared too.
    slope = (swing.roll(-1, -3) - swing.roll(1, -3)) / 2
    drift = (swing[:, :, 1:] * slope[:, :, :-1]).mean(2)
    stress = swing[..., :1] * swing[..., 1:]
    statistics = torch.cat([*(term.mean(2) for term in (valid, swing, swing.square(), stress)), drift], -1)
    gap = F.adaptive_avg_pool2d((statistics[0] - statistics[1]).movedim(-1, 1), _BLOCKS)
    allowed = (_STANDARD_ERRORS * gap.std(0) / len(gap) ** 0.5).clamp(_HARMLESS, _TOO_LARGE)
    return bool((gap.mean(0).abs() <= allowed).all())
