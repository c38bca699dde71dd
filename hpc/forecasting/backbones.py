"""Builds and calls a forecaster's network. This is where a network is plugged in.

A backbone is a `torch.nn.Module` that is built as `Net(in_channels, out_channels, dims, **options)` and maps
(batch, in_channels, *space) to (batch, out_channels, *space). It needs nothing but `forward`. If it has a method
`set_wrap(periodic)`, that is told before each call along which axes it may pad periodically.
"""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from datastore import InputError
from hpc.engine import plugins
from hpc.forecasting.config import Network
from hpc.nets.gated import GatedNet
from hpc.nets.unet import UNet

BUILT_IN: dict[str, type[UNet | GatedNet]] = {"unet": UNet, "gated": GatedNet}


def build(settings: Network, in_channels: int, out_channels: int, dims: int) -> nn.Module:
    """The network that `model.network` names."""
    if settings.network in BUILT_IN:
        size: dict[str, Any] = {"width": settings.width, "multipliers": settings.multipliers, "blocks": settings.blocks}
        return BUILT_IN[settings.network](in_channels, out_channels, dims, **size)
    network_class = plugins.network_class(settings.network)
    try:
        inspect.signature(network_class).bind(in_channels, out_channels, dims, **settings.options)
    except TypeError as error:
        raise InputError(
            f"model.network={settings.network} cannot be built as (in_channels, out_channels, dims, **model.options): "
            f"{error}. Correct model.options, or wrap it in a class that takes those arguments."
        ) from error
    return network_class(in_channels, out_channels, dims, **settings.options)


def call(network: nn.Module, inputs: Tensor, out_channels: int, wrap: Sequence[bool], *more: Tensor) -> Tensor:
    """The network's output as float32. One with complex weights runs without autocast, as they have no 16-bit form."""
    if set_wrap := getattr(network, "set_wrap", None):
        set_wrap(wrap)
    is_complex = not isinstance(network, UNet | GatedNet) and any(
        weight.is_complex() for weight in network.parameters()
    )
    with torch.autocast(inputs.device.type, enabled=False) if is_complex else nullcontext():
        output = network(inputs, *more)
    expected = (len(inputs), out_channels, *inputs.shape[2:])
    if not isinstance(output, Tensor) or output.shape != expected or output.is_complex():
        given = f"{output.dtype} of {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"model.network must map {tuple(inputs.shape)} to a real tensor of {expected}, not {given}")
    return output.float()
