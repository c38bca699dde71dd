"""Stretches of a network that need all the digits of float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def without_tf32() -> Iterator[None]:
    """Stops a GPU from rounding the factors of float32 convolutions and matrix products to TF32's 10 bits."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Submissions run on torch 2.2, which has only the older switches. Newer versions refuse to read those once a
    # program has set the newer ones.
    switches: list[tuple[object, str, str | bool]]
    if hasattr(cudnn, "conv"):
        switches = [(cudnn.conv, "fp32_precision", "ieee"), (matmul, "fp32_precision", "ieee")]
    else:
        switches = [(cudnn, "allow_tf32", False), (matmul, "allow_tf32", False)]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    try:
        for owner, name, value in switches:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Runs a stretch of a forward pass without autocast and without TF32."""
    with torch.autocast(device.type, enabled=False), without_tf32():
        yield


def wide_dtype(x: Tensor) -> torch.dtype:
    """float32, or float64 for a tensor that has it."""
    return torch.promote_types(x.dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    """`x` in float32, unless it is float64."""
    return x.to(wide_dtype(x))


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type in which a convolution of `x` would run: autocast's if that is on, and otherwise its own."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    if x.is_cpu:  # torch 2.2 has a pair of functions for each kind of device
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else x.dtype
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else x.dtype
