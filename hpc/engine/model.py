"""The base of every method's model: one normaliser, saved with the weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datastore import Store
from hpc.engine.devices import autocast


class Model(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, data: dict[str, Any]) -> None:
        """`data` describes the training store; see hpc.engine.card."""
        super().__init__()
        self.data = data
        #: Set when the model is loaded for use. In training it is None, and the engine sets the precision.
        self.compute_dtype: torch.dtype | None = None
        shape = (len(data["channels"]), *[1] * len(data["space"]))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def set_statistics(self, mean: np.ndarray, std: np.ndarray) -> None:
        for buffer, values in ((self.mean, mean), (self.std, std)):
            buffer.copy_(torch.as_tensor(values).view_as(buffer))

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean.cpu().numpy(), self.std.cpu().numpy()

    def standardise(self, physical: Tensor) -> Tensor:
        return (physical - self.mean) / self.std

    def physical(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standard, self.std)

    def tensor(self, values: Any) -> Tensor:
        """An array or tensor from a user, as float32 on the model's device."""
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
        return values.to(self.mean.device, torch.float32)

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.compute_dtype is None else autocast(self.mean.device, self.compute_dtype)

    def bind(self, store: Store) -> None:
        """Tells the model which store its inputs will come from."""
