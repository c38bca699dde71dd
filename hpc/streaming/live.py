"""A forecaster that takes windows one at a time. This file is exported: torch, relative imports and Python 3.10."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..nets.fno import FNO
from .adapters import E033, Adapter, Descent, Forecast, Step
from .calibrated import Calibrated
from .predictor import Predictor, moments

ADAPTERS = {"none": Adapter, "e033": E033, "last_layer": Descent, "whole_model": Descent, "calibrated": Calibrated}


def is_sound(window: Tensor) -> bool:
    """False for a window with NaN or infinity, and for one that is all zeros or a constant."""
    low, high = torch.aminmax(window.flatten(0, 2).T.contiguous(), dim=1)
    return bool((high - low).max().nan_to_num(0, 0) > 0)


class Stream:
    """Forecasts one trajectory. It works on its own copy of the network, prepared for inference."""

    def __init__(self, predictor: Predictor, settings: dict[str, Any], dtype: torch.dtype = torch.float32) -> None:
        """`settings` is the `evaluate` section of a recipe."""
        self._predictor, self._settings = copy.deepcopy(predictor).eval().requires_grad_(False), settings
        self._kind, self._device = ADAPTERS[settings["adapter"]], predictor.statistics.device
        self._dtype = None if dtype == torch.float32 or self._kind.trains else dtype
        if isinstance(self._predictor.net, FNO) and not self._kind.trains:
            self._predictor.net.fold()
            self._predictor.net.layers.to(dtype)  # reading these weights is much of a step
        self._graph: Any = None
        self._adapter = self._kind(self._predictor, settings)
        self.reset()

    def reset(self) -> None:
        """Forgets everything, for a new trajectory."""
        self._adapter.undo()
        self._adapter = self._kind(self._predictor, self._settings)
        self._past: deque[Tensor] = deque(maxlen=self._predictor.spec["memory"])
        #: The latest step that had a sound input, and whether that was the very last one.
        self._last: Step | None = None
        self._fresh = False
        self.bad_windows = 0
        self.loss: float | None = None

    def _tensor(self, values: Any) -> Tensor:
        window = values if isinstance(values, Tensor) else torch.tensor(values)
        shape = (self._predictor.spec["window"], *(self._last.window.shape[1:3] if self._last else window.shape[1:3]))
        if window.ndim != 4 or window.shape[:3] != shape or window.shape[3] not in (2, 3):
            raise ValueError(f"a window is (time, row, column) = {shape} with u, v last, not {tuple(window.shape)}")
        return window[..., :2].to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    @torch.no_grad()
    def step(self, window: Any, revealed: Any = None) -> Forecast:
        """The next window after `window`, (time, row, column, u and v), with bounds, in physical units.

        `window` is also the truth for the previous forecast, unless that is given as `revealed`. A window that is
        not sound is counted, teaches nothing, and gets the forecast of the last sound one.
        """
        window = self._tensor(window)
        sound, self.loss = is_sound(window), None
        target = window if revealed is None else self._tensor(revealed)
        if self._last and self._fresh and (sound if revealed is None else is_sound(target)):
            self.loss = self._adapter.learn(self._last, target)
        self._fresh = sound
        if sound:
            self._past.append(moments(window))
            past = torch.stack(tuple(self._past)).sum(0)
            self._last = Step(window, past, *self._predict(window, past))
        else:
            self.bad_windows += 1
        if self._last is None:
            level = window.nan_to_num(0, 0, 0).mean(0).expand_as(window)
            return Forecast(level.clone(), level - self._settings["sigma"], level + self._settings["sigma"])
        forecast, lower, upper = self._adapter.finish(self._last)
        return Forecast(forecast.clone(), lower, upper)

    def _network(self, window: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None, cache_enabled=False):
            forecast, centre = self._predictor(window[None], past[None])
        return forecast[0], centre[0]

    def _predict(self, window: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        on_graph = self._device.type == "cuda" and not self._kind.trains
        return self._replayed(window, past) if on_graph else self._network(window, past)

    def _replayed(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The network as a CUDA graph: at batch 1, launching its kernels one by one takes longer than running them."""
        if self._graph is None or self._graph[1][0].shape != inputs[0].shape:
            graph, held, side = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs], torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    self._network(*held)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                self._graph = (graph, held, self._network(*held))
        graph, held, outputs = self._graph
        for place, tensor in zip(held, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()
        return tuple(tensor.clone() for tensor in outputs)
