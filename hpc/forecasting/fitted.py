"""What a forecaster has measured on its training data. It is saved with the weights. This module imports no torch."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import Field

from datastore.format.metadata import Axis, Channel, axis_names, channel_by_name, grouped
from hpc.engine.metadata import DataDescription, Json, Record


class InputScale(Record):
    """How a constant field or a trajectory's parameter is standardised for the network."""

    name: str
    mean: float
    std: float
    #: Whether `mean` and `std` are those of the logarithm.
    logarithmic: bool = False

    def standardise(self, value: float) -> float:
        """One value, as the network sees it."""
        return ((math.log(value) if self.logarithmic else value) - self.mean) / self.std


class Inputs(Record):
    """What the network is given besides the frames. Its weights depend on this, so --init keeps it."""

    #: A prior's forecast.
    prior: bool = False
    #: Which cells of each past frame are missing.
    mask: bool = False
    #: Whether a velocity of exactly 0 marks a missing cell too.
    zeros_are_missing: bool = False
    constants: list[InputScale] = Field(default=[])
    parameters: list[InputScale] = Field(default=[])
    #: The axes whose local spacing it is told.
    stretched: list[int] = Field(default=[])
    #: Whether it expects the axis order of the source's files, as imported weights do, rather than the store's.
    file_axes: bool = False

    @property
    def conditions(self) -> int:
        """The number of input channels that stay the same throughout a trajectory."""
        return len(self.constants) + len(self.parameters) + len(self.stretched)


class SolverUnits(Record):
    """How the stored channels relate to the solver's velocity and pressure. Components are along x, y[, z]."""

    #: The solver's velocity, in the grid's lengths per unit of time, is (stored - centre) × gain.
    centres: list[float]
    gains: list[float]
    #: The velocity with which the whole flow is carried along, besides that.
    drift: list[float]
    #: For each channel, how much it changes with the solver's pressure. For the pressure itself, that is the density.
    densities: list[float]
    #: For each channel, whether the solver forecasts it. The others persist.
    solved: list[bool]


class Carrier(Record):
    """The velocity that carries the flow, in the grid's lengths per unit of time: (stored - centre) × gain + drift.

    Components are along x, y[, z]. For a vorticity there is one centre and one gain.
    """

    centres: list[float]
    gains: list[float]
    drift: list[float]


class Lagrangian(Record):
    """What Lagrangian persistence takes from the training frames."""

    carrier: Carrier
    #: (lead, 2, channel): how much counts of the change by being carried, and of the carried tendency.
    weights: list[list[list[float]]]


class Assimilation(Record):
    """What the assimilating solver takes from the training frames. It is in the store's lengths and time."""

    #: The channels that it is shown: the velocity along x, y[, z], or a plane flow's vorticity.
    observed: list[int]
    carrier: Carrier
    viscosity: float
    #: A speed. Times the highest wavenumber, it is the rate at which the hyperviscosity damps that.
    damping: float
    #: Whether something keeps the flow's energy from falling.
    steady: bool
    #: The channels that it forecasts.
    channels: list[int] = Field(default=[])
    #: For each channel that is not observed, how much it changes with the solver's pressure.
    densities: list[float] = Field(default=[])


class Orientation(Record):
    """A rotation or reflection of a grid: new axis i is old axis order[i], reversed if flips[i]."""

    order: tuple[int, ...]
    flips: tuple[bool, ...]


class Symmetries(Record):
    """The changes under which the training data looks the same."""

    #: They form a group, so the identity is among them.
    orientations: list[Orientation]
    #: For each axis, whether a periodic shift along it is one.
    shifts: list[bool]
    #: (stored - centre) × unit is what changes sign, or moves to another channel. Each has one entry per channel.
    centres: list[float]
    units: list[float]


class Fitted(Record):
    """Everything that is fitted and is not a tensor."""

    #: Those that are forecast.
    channels: list[Channel]
    axes: list[Axis]
    #: For each axis, whether the convolutions wrapped along it in training.
    padding: list[bool]
    inputs: Inputs = Inputs()
    #: The channels that never changed in training, which persist.
    steady: list[int] = Field(default=[])
    #: Whether the training frames had missing values.
    masked: bool = False
    #: The prior of `model.prior=true`, or those that `auto` and `lagrangian` have chosen.
    solver: SolverUnits | None = None
    assimilation: Assimilation | None = None
    lagrangian: Lagrangian | None = None
    symmetries: Symmetries | None = None
    #: If the velocity is divergence-free, the factor that each component, along x, y[, z], has in that divergence.
    solenoidal: list[float] | None = None
    #: [k, E(k)] of the training frames, if the objective asked for it.
    spectrum: list[list[float]] | None = None
    #: A run that began under format version 1 keeps that version's symmetries and choice of best weights.
    version_1: bool = False

    @classmethod
    def read(cls, stored: Json, data: DataDescription) -> Self:
        """The record in a weights file, of either format version."""
        if "axes" in stored:
            return cls.model_validate(stored)
        channels = [channel_by_name(name, "cubes") for name in data.channels]
        solver = None
        if stored.get("prior"):
            solver = SolverUnits(
                centres=[0.0] * 3,
                gains=[1.0] * 3,
                drift=[0.0] * 3,
                densities=[float(name == "p") for name in data.channels],
                solved=[name in ("u", "v", "w", "p") for name in data.channels],
            )
        return cls(
            channels=channels,
            axes=even_axes(data),
            padding=[True] * 3,
            inputs=Inputs(prior=solver is not None, file_axes=stored.get("file_axes", False)),
            solver=solver,
            spectrum=stored.get("spectrum"),
            version_1=True,
        )

    @property
    def prior_name(self) -> str | None:
        """What the prior is called in a table of scores, if there is one."""
        if self.solver or self.assimilation:
            return "solver"
        return "lagrangian" if self.lagrangian else None

    @property
    def velocity(self) -> list[int]:
        """The channels of the velocity along x, y[, z]. It is empty unless there is one for every axis."""
        return velocity_channels(self.channels, len(self.axes))


def even_axes(data: DataDescription) -> list[Axis]:
    """The axes of an evenly spaced grid without walls."""
    dims = len(data.space)
    described = zip(axis_names(dims), data.space, data.spacing or [1.0] * dims, data.periodic, strict=True)
    return [Axis(name=name, size=size, spacing=step, periodic=wraps) for name, size, step, wraps in described]


def components(group: dict[str, int], dims: int) -> list[int]:
    """A vector's channels along x, y[, z], or none if it lacks one."""
    return [group[axis] for axis in "xyz"[:dims]] if set("xyz"[:dims]) <= set(group) else []


def velocity_channels(channels: Sequence[Channel], dims: int) -> list[int]:
    """The positions in `channels` of the velocity along x, y[, z], or none if it lacks one."""
    return components(grouped(channels, "vector").get("velocity", {}), dims)
