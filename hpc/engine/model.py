"""The bases of every method's model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from datastore import Store
from hpc.engine.devices import autocast
from hpc.engine.metadata import DataDescription


class Model(nn.Module):
    """A module that can be rebuilt from its weights file, which keeps `data` and `fitted` beside the tensors."""

    #: What the method fitted to the data that is not a tensor, if anything.
    fitted: BaseModel | None = None

    def __init__(self, data: DataDescription, **for_other_bases: Any) -> None:
        super().__init__(**for_other_bases)
        self.data = data
        #: Set when the model is loaded for use. In training it is None, and the engine sets the precision.
        self.compute_dtype: torch.dtype | None = None

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    def tensor(self, values: Any) -> Tensor:
        """An array or tensor from a user, as float32 on the model's device."""
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
        return values.to(self.device, torch.float32)

    def precision(self) -> AbstractContextManager[Any]:
        """The autocast that a loaded model should compute under."""
        return nullcontext() if self.compute_dtype is None else autocast(self.device, self.compute_dtype)

    def bind(self, store: Store) -> None:
        """Tells a loaded model which store its inputs will come from."""


class StandardisedModel(Model):
    """A model with one mean and standard deviation per channel, each (channel, 1, ...), saved with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, data: DataDescription) -> None:
        super().__init__(data)
        shape = (len(data.channels), *[1] * len(data.space))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def set_statistics(self, mean: np.ndarray, std: np.ndarray) -> None:
        """Takes one value of each per channel, in physical units."""
        self.mean.copy_(torch.as_tensor(mean).view_as(self.mean))
        self.std.copy_(torch.as_tensor(std).view_as(self.std))

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, each (channel, 1, ...)."""
        return self.mean.cpu().numpy(), self.std.cpu().numpy()

    def standardise(self, physical: Tensor) -> Tensor:
        """(..., channel, *space), from physical to standardised units."""
        return (physical - self.mean) / self.std

    def physical(self, standard: Tensor) -> Tensor:
        """(..., channel, *space), from standardised to physical units."""
        return torch.addcmul(self.mean, standard, self.std)
