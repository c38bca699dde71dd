"""The loss of a forecast against the truth: a built-in one, or a user's function."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from datastore import InputError
from hpc.engine import plugins
from hpc.forecasting.model import Context, Forecaster


@dataclass(frozen=True)
class Example:
    """A batch as the objective needs it. Fields are (batch, horizon, channel, *space)."""

    context: Context
    #: In standardised units, with missing values filled from their neighbours.
    truth: Tensor
    #: Where the truth was measured. None if it was everywhere.
    valid: Tensor | None


def _crps(errors: Tensor) -> Tensor:
    """The fair CRPS of two members, half of it over the points and half over the Fourier coefficients.

    Points alone would not tell noise of the right spectrum from any other of the same size.
    """

    def fair(values: Tensor) -> Tensor:
        first, second = values.chunk(2)
        return values.abs().mean() - (first - second).abs().mean() / 2

    modes = torch.fft.rfftn(errors, dim=tuple(range(3, errors.ndim)), norm="ortho")
    return (fair(errors) + math.sqrt(2) * fair(torch.view_as_real(modes))) / 2


class Loss:
    """What `train.loss` names. Missing cells count in none."""

    def __init__(self, name: str) -> None:
        self._name = name
        #: How many forecasts of each sample it compares. The batch holds every sample's first, and then its second.
        self.members = 2 if name == "crps" else 1
        self._function = plugins.function(name) if plugins.is_reference(name) else None

    @property
    def is_built_in(self) -> bool:
        """Whether it is `of_error` alone, rather than a user's function."""
        return self._function is None

    def of_error(self, error: Tensor, valid: Tensor | None) -> Tensor:
        """The built-in loss, averaged over space and the batch, and summed over frames and channels."""
        error = error if valid is None else error.where(valid, 0)
        if self._name == "crps":
            return _crps(error) * error.shape[1] * error.shape[2]
        return (error.abs() if self._name == "mae" else error.square()).mean() * error.shape[1] * error.shape[2]

    def __call__(self, model: Forecaster, output: Tensor, example: Example, counts: Tensor | None = None) -> Tensor:
        """The loss of the network's output, which is in the working space.

        A user's function gets (forecast, truth) in standardised units. The forecast equals the truth in missing cells,
        and wherever `counts` is false.
        """
        if self._function is None:
            return self.of_error(output - model.working(example.truth, example.context), example.valid)
        forecast = model.standard(output, example.context)
        for used in (example.valid, counts):
            forecast = forecast if used is None else forecast.where(used, example.truth)
        with torch.autocast(output.device.type, enabled=False):
            value = self._function(forecast, example.truth)
        if not (isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()):
            given = f"{value.dtype} of {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"train.loss={self._name} must return a tensor with one real number, not {given}")
        return value
