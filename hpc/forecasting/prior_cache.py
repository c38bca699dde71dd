"""The prior's forecasts for the training windows, which never change and so are made once."""

import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datastore.common import atomic_io

#: No forecast is written that would leave less free space than this, or than this many of its own size.
_SPARE_BYTES, _SPARE_FORECASTS = 4 << 30, 32


class PriorCache:
    """Keeps them in up to `room` bytes of memory, and in a folder that all ranks and later starts share."""

    def __init__(self, room: int, folder: Path | None) -> None:
        self._room, self._folder = room, folder
        self._held: dict[int, Tensor] = {}

    def get(self, target: int) -> Tensor | None:
        """The forecast that starts at this frame, on the CPU, if anyone has made it."""
        if target in self._held or self._folder is None:
            return self._held.get(target)
        try:
            forecast = torch.from_numpy(np.load(self._folder / f"{target}.npy"))
        except (OSError, ValueError, EOFError):  # one that is damaged is made again
            return None
        self._hold(target, forecast)
        return forecast

    def put(self, target: int, forecast: Tensor) -> None:
        """Keeps a forecast, which is on the CPU, wherever there is room."""
        self._hold(target, forecast)
        if self._folder is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free > max(_SPARE_BYTES, _SPARE_FORECASTS * forecast.nbytes):
            with atomic_io.replacing(self._folder / f"{target}.npy") as scratch, scratch.open("wb") as file:
                np.save(file, forecast.numpy())

    def _hold(self, target: int, forecast: Tensor) -> None:
        if forecast.nbytes * (len(self._held) + 1) <= self._room:
            self._held[target] = forecast
