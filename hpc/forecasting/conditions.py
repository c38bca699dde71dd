"""The network's inputs that stay the same throughout a trajectory: constant fields, parameters and local spacing."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from datastore import InputError, Store
from hpc.forecasting.config import Region
from hpc.forecasting.fitted import Inputs, InputScale
from hpc.forecasting.grid import Grid

#: A positive parameter that spans more than this factor, as Reynolds numbers do, is taken by its logarithm.
_LOGARITHMIC_FROM = 3.0


def stacked_conditions(
    inputs: Inputs, grid: Grid, parameters: Mapping[str, object], constants: np.ndarray
) -> np.ndarray:
    """(condition, *space) as the network takes them. `constants` is (constant, *space), in the order of `inputs`."""
    planes: list[np.ndarray | float] = [
        np.nan_to_num((field - scale.mean) / scale.std)
        for field, scale in zip(constants, inputs.constants, strict=True)
    ]
    for scale in inputs.parameters:
        value = _number(parameters.get(scale.name))
        if value is None or (scale.logarithmic and value <= 0):
            raise InputError(
                f"the model needs the parameter {scale.name} as a {'positive ' if scale.logarithmic else ''}number; "
                f"it was given {dict(parameters) or 'none'}"
            )
        planes.append(scale.standardise(value))
    if not all(grid.stretched[axis] for axis in inputs.stretched):
        raise InputError("the model was trained on a stretched grid, and needs the same axes to be stretched here")
    planes += [grid.log_spacing(axis) for axis in inputs.stretched]
    stacked = np.empty((len(planes), *grid.shape), np.float32)
    for target, plane in zip(stacked, planes, strict=True):
        target[...] = plane
    return stacked


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None


def parameters_of(store: Store, trajectory: int) -> dict[str, object]:
    """What the store records of one trajectory, and of all."""
    own = store.meta.trajectories[trajectory].parameters if store.meta.trajectories else {}
    return {**store.meta.parameters, **own}


def fit_parameters(store: Store, trajectories: Sequence[int], names: Sequence[str] | None) -> list[InputScale]:
    """The scales of the named parameters over the training trajectories, or else of each that describes them."""
    everywhere = [parameters_of(store, index) for index in range(len(store.trajectories))]
    scales = []
    for name in everywhere[0] if names is None else names:
        numbers = [_number(parameters.get(name)) for parameters in everywhere]
        if None in numbers and names is not None:
            raise InputError(f"data.parameters: not every trajectory of {store.path} has a number named {name!r}")
        values = np.array(numbers, float)
        trained = values[list(trajectories)]
        if names is None and (None in numbers or np.ptp(trained) == 0 or _only_counts(name, values)):
            continue
        logarithmic = bool(values.min() > 0 and trained.max() > _LOGARITHMIC_FROM * trained.min())
        trained = np.log(trained) if logarithmic else trained
        scales.append(InputScale(name=name, mean=trained.mean(), std=trained.std() or 1, logarithmic=logarithmic))
    return scales


def _only_counts(name: str, values: np.ndarray) -> bool:
    """Whether a parameter merely numbers the trajectories, from 0 or 1, and so says nothing about a new one."""
    return name == "seed" or any(np.array_equal(np.sort(values), np.arange(len(values)) + first) for first in (0, 1))


def fit_constants(store: Store, trajectories: Sequence[int], region: Region) -> list[InputScale]:
    """The mean and standard deviation of each constant field over these trajectories."""
    if not store.meta.constants:
        return []
    moments = []
    for trajectory in trajectories:
        fields = np.ma.masked_invalid(store.constants(trajectory, region).reshape(len(store.meta.constants), -1))
        moments.append(np.ma.stack([fields.mean(1, np.float64), fields.var(1, np.float64)]))
    means, variances = np.ma.stack(moments, 1)
    mean, std = means.mean(0).filled(0), np.sqrt((variances.mean(0) + means.var(0)).filled(0))
    return [InputScale(name=c.name, mean=mean[i], std=std[i] or 1) for i, c in enumerate(store.meta.constants)]
