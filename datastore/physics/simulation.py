"""A solver as the origin of a store."""

from abc import abstractmethod
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
import torch

from datastore.common.errors import InputError
from datastore.common.settings import Settings
from datastore.convert.computed import Computed
from datastore.convert.source import Layout

_FLOWS = {
    "fit": "turbulence:Forced",
    "tgv": "turbulence:TaylorGreen",
    "ns2d": "plane:Vorticity",
    "ks2d": "plane:KuramotoSivashinsky",
    "points": "shapes:Points",
    "wake": "wake:Wake",
}


class Flow(Settings):
    """The settings of one kind of simulation, and how to run it."""

    device: Literal["auto", "cpu", "cuda"] = "auto"

    @abstractmethod
    def layout(self) -> Layout:
        """The description of the store that it fills."""

    @abstractmethod
    def run(self, device: str) -> Iterator[np.ndarray]:
        """Every frame in order, each (channel, *space)."""


def flow_class(name: str) -> type[Flow]:
    """The simulation that `data simulate NAME` runs."""
    if name not in _FLOWS:
        raise InputError(f"there is no simulation named {name!r}; choose from {', '.join(_FLOWS)}")
    return resolve_name(f"datastore.physics.{_FLOWS[name]}")


def simulation(name: str, values: dict[str, Any]) -> Computed:
    """The named simulation with these settings, ready for the writer. Nothing is computed until it is read."""
    flow = flow_class(name).parse(values, name)
    layout = flow.layout()
    layout.format, layout.parameters = f"simulated-{name}", flow.model_dump(exclude={"device"})

    def frames() -> Iterator[np.ndarray]:
        if flow.device == "cuda" and not torch.cuda.is_available():
            raise InputError("device=cuda: torch sees no GPU here")
        return flow.run("cuda" if flow.device != "cpu" and torch.cuda.is_available() else "cpu")

    return Computed(f"simulated {name}", layout, frames)
