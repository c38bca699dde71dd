"""What streaming takes from a store: its velocity, and the scale of that. This module imports no torch."""

import numpy as np
from pydantic import BaseModel

from datastore import InputError, Store

#: RealPDE's width constant for intervals, in m/s. It is the mean of the standard deviations of its u and v.
OFFICIAL_SIGMA = 0.0563870259
#: In RealPDE's water tunnel the free stream is about this many m/s for each unit of Reynolds number.
_SPEED_PER_REYNOLDS = 1.4e-5
#: The mean of u over the field of view, as a share of that: 0.7 in the measured runs, behind the airfoil.
_SHARE_OF_FREE_STREAM = (0.3, 1.5)


class Fitted(BaseModel):
    """What a streaming model took from its training data. The defaults describe the weights of version 1."""

    #: Whether each component has its own origin and unit; see `Predictor.units`.
    standardised: bool = False
    #: The width constant of the intervals for u and for v, in the data's units.
    sigma: tuple[float, float] = (OFFICIAL_SIGMA, OFFICIAL_SIGMA)
    #: Whether the flow's mirror image, with the rows reversed, has the same statistics.
    symmetric: bool = True


def velocity_channels(store: Store) -> list[int]:
    """The channels of the velocity along x and y: the vector named `velocity`, or else the store's only vector."""
    if store.kind != "runs":
        raise InputError(f"{store.path} holds {store.kind}, and streaming takes time series of 2D velocity fields")
    vectors = {name: axes for name, axes in store.meta.groups("vector").items() if {"x", "y"} <= axes.keys()}
    name = next(iter(vectors)) if len(vectors) == 1 else "velocity"
    if name not in vectors:
        found = f"the vectors {', '.join(vectors)}, and none is named velocity" if vectors else "no vector"
        raise InputError(
            f"streaming takes a velocity along x and y, but the channels {store.channels} of {store.path} have "
            f"{found}. Name its components u and v when you convert it."
        )
    return [vectors[name]["x"], vectors[name]["y"]]


def velocity_statistics(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """The training mean and standard deviation of (u, v). A component that never varies takes the other's deviation."""
    channels, statistics = velocity_channels(store), store.meta.statistics
    if statistics is None:
        raise InputError(f"{store.path} has no training frames. Set some with `eddyline data split`.")
    mean, std = np.array(statistics.mean)[channels], np.array(statistics.std)[channels]
    if not std.max() > 0:
        raise InputError(f"the velocity in the training frames of {store.path} never varies")
    return mean, np.where(std > 0, std, std.max())


def is_realpde(store: Store) -> bool:
    """Whether these are RealPDE's runs, or their simulated stand-in, in m/s.

    They are known by a Reynolds number and an angle of attack for each run, and a speed that suits those in its tunnel.
    """
    runs = store.meta.trajectories
    if not runs or not all(
        "aoa" in run.parameters and isinstance(run.parameters.get("re"), int | float) for run in runs
    ):
        return False
    trained = [runs[store.trajectory_of(span.start)].parameters["re"] for span in store.split("train")]
    free_stream = _SPEED_PER_REYNOLDS * np.mean(np.array(trained, float))
    lowest, highest = _SHARE_OF_FREE_STREAM
    return bool(lowest * free_stream < velocity_statistics(store)[0][0] < highest * free_stream)


def interval_sigma(store: Store) -> tuple[float, float]:
    """The width constant for u and for v: the official one for RealPDE's data, else each one's standard deviation."""
    u, v = velocity_statistics(store)[1].tolist()
    return (OFFICIAL_SIGMA, OFFICIAL_SIGMA) if is_realpde(store) else (u, v)
