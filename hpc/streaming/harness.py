"""A Stream behind the RealPDE harness's interface. This file is exported: torch, numpy and Python 3.10."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .live import Stream
from .predictor import Predictor

#: The organisers' constants for (u, v): the input's mean and standard deviation, then the target's.
ORGANISERS = [
    [0.154960856, -0.000513992854],
    [0.0968056545, 0.015960684],
    [0.154962569, -0.000517793698],
    [0.0968104079, 0.0159636438],
]
#: In m/s. A masked zero comes back from standardisation as about 1e-8.
_MASKED = 2e-7


class Harnessed:
    """The harness standardises with the organisers' constants, whatever statistics the run itself has."""

    def __init__(self, folder: str, device: Any) -> None:
        about = json.loads(Path(folder, "forecaster.json").read_text())
        predictor = Predictor(about["model"])
        with np.load(Path(folder, "weights.npz")) as file:
            predictor.load_state_dict({name: torch.from_numpy(file[name]) for name in file})
        self._stream = Stream(predictor.to(device), about["evaluate"], getattr(torch, about["dtype"]))
        self._constants = torch.tensor(ORGANISERS, device=device)

    def reset_ttt_state(self) -> None:
        self._stream.reset()

    def _physical(self, standard: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        values = torch.as_tensor(standard)[0, ..., :2].to(mean) * std + mean
        return values * (values.abs().amax(-1, keepdim=True) >= _MASKED)

    def ttt_step(self, input_norm: Tensor, prev_target_norm: Tensor | None = None) -> tuple[Tensor, dict[str, Any]]:
        mean, std, target_mean, target_std = self._constants
        window = self._physical(input_norm, mean, std)
        # Without a revealed target there is nothing to learn from, which is how a Stream treats a blank one.
        revealed = 0 * window if prev_target_norm is None else self._physical(prev_target_norm, target_mean, target_std)
        outputs = self._stream.step(window, revealed)
        forecast, lower, upper = (
            torch.nn.functional.pad((x - target_mean) / target_std, (0, 1))[None] for x in outputs
        )
        return forecast, {"adapt_loss": self._stream.loss, "lower": lower, "upper": upper}
