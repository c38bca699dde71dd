"""A Stream behind the interface of the RealPDE competition's harness."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .adapters import Adaptation
from .live import Stream
from .predictor import Architecture, Predictor

#: The organisers' constants for (u, v), in m/s: the input's mean and standard deviation, then the target's.
ORGANISERS = [
    [0.154960856, -0.000513992854],
    [0.0968056545, 0.015960684],
    [0.154962569, -0.000517793698],
    [0.0968104079, 0.0159636438],
]
#: A masked zero comes back from standardisation as a rounding error of the mean. Within ten of those, it is one.
_MASKED = 10 * torch.finfo(torch.float32).eps * ORGANISERS[0][0]


class Harnessed:
    """An exported submission. The harness standardises with the organisers' constants, whatever the run's own are."""

    def __init__(self, folder: str, device: Any) -> None:
        about = json.loads(Path(folder, "forecaster.json").read_text())
        predictor = Predictor(Architecture(**about["architecture"]))
        with np.load(Path(folder, "weights.npz")) as file:
            predictor.load_state_dict({name: torch.from_numpy(file[name]) for name in file})
        self._stream = Stream(predictor.to(device), Adaptation(**about["adaptation"]), getattr(torch, about["dtype"]))
        self._constants = torch.tensor(ORGANISERS, device=device)

    def reset_ttt_state(self) -> None:
        """Forgets everything, for a new trajectory."""
        self._stream.reset()

    def ttt_step(self, input_norm: Tensor, prev_target_norm: Tensor | None = None) -> tuple[Tensor, dict[str, Any]]:
        """The next window and its bounds. All are standardised (1, time, row, column, 3), with a pressure of zero."""
        mean, std, target_mean, target_std = self._constants
        window = _physical(input_norm, mean, std)
        if prev_target_norm is None:
            revealed = torch.zeros_like(window)  # a blank window teaches nothing
        else:
            revealed = _physical(prev_target_norm, target_mean, target_std)
        outputs = self._stream.step(window, revealed)
        forecast, lower, upper = (F.pad((x - target_mean) / target_std, (0, 1))[None] for x in outputs)
        return forecast, {"adapt_loss": self._stream.loss, "lower": lower, "upper": upper}


def _physical(standard: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    values = torch.as_tensor(standard)[0, ..., :2].to(mean) * std + mean
    return values.masked_fill(values.abs().amax(-1, keepdim=True) < _MASKED, 0)
