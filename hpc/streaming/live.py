"""A forecaster that takes windows one at a time."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..nets.fno import FNO
from ..nets.precision import without_tf32
from .adapters import E033, Adaptation, Adapter, BoundedForecast, FineTuning, Prediction
from .calibrated import Calibrated
from .predictor import Predictor
from .windows import cell_sums

ADAPTERS: dict[str, type[Adapter]] = {
    "none": Adapter,
    "e033": E033,
    "last_layer": FineTuning,
    "whole_model": FineTuning,
    "calibrated": Calibrated,
}
#: Passes before a CUDA graph is captured, as torch's documentation advises, so that libraries have chosen kernels.
_WARM_UP = 3


def is_valid(window: Tensor) -> bool:
    """False for a (time, row, column, 2) with an infinity, and for one whose known values are none or all the same."""
    low = window.nan_to_num(torch.inf, torch.inf, -torch.inf).amin(0).amin(0).amin(0)  # quicker than all at once
    high = window.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(0).amax(0).amax(0)
    return bool((high - low).isfinite().all() & (high > low).any())


class _Graphed:
    """A function of CUDA tensors as a graph: at batch 1, launching its kernels takes longer than running them."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> None:
        self.inputs = [tensor.clone() for tensor in inputs]
        self._graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP):
                function(*self.inputs)
        torch.cuda.current_stream().wait_stream(side)
        # torch's default stream for captures stays on the first GPU that used it, and records no other's kernels.
        with torch.cuda.graph(self._graph, stream=side):
            self._outputs = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for place, tensor in zip(self.inputs, inputs, strict=True):
            place.copy_(tensor)
        self._graph.replay()
        return [tensor.clone() for tensor in self._outputs]


class Stream:
    """Forecasts one trajectory, window by window. It works on its own copy of the network, prepared for inference.

    Example:
        stream = hpc.load("runs/stream").stream(coverage=0.9)
        for window in windows:
            forecast, lower, upper = stream.step(window)
    """

    def __init__(self, predictor: Predictor, settings: Adaptation, dtype: torch.dtype = torch.float32) -> None:
        self._predictor, self.settings = copy.deepcopy(predictor).eval().requires_grad_(False), settings
        self._kind, self._device = ADAPTERS[settings.adapter], predictor.statistics.device
        self._units = self._predictor.units()
        self._dtype = None if dtype == torch.float32 or self._kind.trains else dtype
        if isinstance(self._predictor.net, FNO) and not self._kind.trains:
            self._predictor.net.fold()
            self._predictor.net.layers.to(dtype)  # reading these weights is much of a step
        self._graphed: _Graphed | None = None
        self._adapter = self._kind(self._predictor, settings)
        self.reset()

    def reset(self) -> None:
        """Forgets everything, for a new trajectory."""
        self._adapter.undo()
        self._adapter = self._kind(self._predictor, self.settings)
        self._past: deque[Tensor] = deque(maxlen=self._predictor.architecture.memory)
        #: The latest prediction from a valid window, and whether that window was the very last one.
        self._last: Prediction | None = None
        self._fresh = False
        self.bad_windows = 0
        #: The loss on the latest revealed window, for an adapter that has one.
        self.loss: float | None = None

    @torch.no_grad()
    @without_tf32()
    def step(self, window: Any, revealed: Any = None) -> BoundedForecast:
        """The window after `window`, an array or tensor of (time, row, column, u and v), all in physical units.

        NaN marks a missing value. `window` is also the truth for the previous forecast, unless that is given as
        `revealed`. A window that is blank, constant or infinite is counted in `bad_windows`, teaches nothing, and gets
        the forecast of the last valid one.
        """
        window, self.loss = self._working(window), None
        valid = is_valid(window)
        target = window if revealed is None else self._working(revealed)
        if self._last and self._fresh and (valid if revealed is None else is_valid(target)):
            self.loss = self._adapter.reveal(self._last, target)
        self._fresh = valid
        if valid:
            self._past.append(cell_sums(window))
            past = torch.stack(tuple(self._past)).sum(0)
            self._last = Prediction(window, past, *self._predict(window, past))
        else:
            self.bad_windows += 1
        if self._last is None:
            level = window.nan_to_num(0, 0, 0).mean(0).expand_as(window)
            outputs = BoundedForecast(level, level - self._adapter.sigma, level + self._adapter.sigma)
        else:
            outputs = self._adapter.finish(self._last)
        return BoundedForecast(*map(self._units.physical, outputs))

    def _working(self, values: Any) -> Tensor:
        window = values if isinstance(values, Tensor) else torch.from_numpy(_floats(values))
        grid = (self._last.window if self._last else window).shape[1:3]
        shape = (self._predictor.architecture.window, *grid)
        if window.ndim != 4 or window.shape[:3] != shape or window.shape[3] not in (2, 3):
            raise ValueError(f"a window is (time, row, column) = {shape} with u, v last, not {tuple(window.shape)}")
        return self._units.working(window[..., :2].to(self._device, torch.float32).contiguous())

    def _predict(self, window: Tensor, past: Tensor) -> Sequence[Tensor]:
        if self._device.type != "cuda" or self._kind.trains:
            return self._network(window, past)
        with torch.cuda.device(self._device):
            if self._graphed is None or self._graphed.inputs[0].shape != window.shape:
                self._graphed = _Graphed(self._network, window, past)
            return self._graphed(window, past)

    def _network(self, window: Tensor, past: Tensor) -> Sequence[Tensor]:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None, cache_enabled=False):
            forecast, centre = self._predictor(window[None], past[None])
        return forecast[0], centre[0]


def _floats(values: Any) -> np.ndarray:
    """A float32 copy, with NaN for whatever a numpy masked array hides."""
    return np.ma.array(values, np.float32, copy=True, order="C").filled(np.nan)
