"""What a weights file says of itself: its recipe, its training data and where it came from. It imports no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator
from safetensors import SafetensorError, safe_open

from datastore import InputError, Store
from datastore.format.metadata import Kind, Record

#: The version of run folders, weights files and evaluation results.
FORMAT_VERSION = 2
#: The one tensor of a weights file that is not the model's: the digests of the frames that it was trained on.
TRAINED_FRAMES = "eddyline.trained_frames"

#: A record whose type only its method knows, such as a recipe, as it is stored.
Json = Mapping[str, Any]


class Versioned(Record):
    """A record that is a whole file, and so says which version of the format it has."""

    eddyline_format: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, document: Any, path: Path) -> Self:
        """Raises InputError if a later release wrote the document, and ValueError if it is not such a record."""
        if not isinstance(document, dict) or not isinstance(document.get("eddyline_format"), int):
            raise ValueError("it has no eddyline_format")
        if document["eddyline_format"] > FORMAT_VERSION:
            raise InputError(f"{path} has run format {document['eddyline_format']}, which needs a newer Eddyline.")
        return cls.model_validate(document)


class DataDescription(Record):
    """The store that a model was trained on. Per-axis lists follow its order, (z, y, x) or (y, x)."""

    kind: Kind
    channels: list[str]
    roles: list[str] = Field(default=[])
    #: The grid's number of points along each axis; empty for a point set.
    space: list[int] = Field(default=[])
    #: In the store's units of length and time; None where imported weights do not say.
    spacing: list[float] | None = None
    dt: float | None = None
    periodic: list[bool] = Field(default=[])
    classes: list[str] | None = None
    #: Store axis i is axis transposition[i] of the files that it was converted from.
    transposition: list[int] | None = None
    #: Whether the model picks its own channels from a store, and so checks them itself.
    by_name: bool = False

    @classmethod
    def of(cls, store: Store) -> Self:
        """The description of all of a store's channels and its whole grid."""
        return cls(
            kind=store.kind,
            channels=store.channels,
            roles=list(store.roles),
            space=list(store.space),
            spacing=store.spacing,
            dt=store.dt,
            periodic=store.periodic,
            classes=store.meta.classes,
            transposition=store.meta.transposition,
        )

    def check(self, store: Store, allow_mismatch: bool) -> None:
        """Refuses a store that the model cannot take, or whose channels, spacing or time step are not those here."""
        channels = self.channels if self.by_name else store.channels
        if len(self.channels) != len(channels) or self.kind != store.kind:
            raise InputError(
                f"{store.path} holds {store.kind} with channels {store.channels}, but the model takes "
                f"{self.kind} with channels {self.channels}"
            )
        differences = []
        lacks_a_field = "tangent" in store.roles and not set(self.channels) <= set(store.channels)
        if channels != self.channels or lacks_a_field:
            differences.append(f"channels {store.channels}, not {self.channels}")
        for name, trained, given in (("spacing", self.spacing, store.spacing), ("time step", self.dt, store.dt)):
            if trained is not None and given is not None and not np.allclose(trained, given, rtol=1e-3, atol=0):
                differences.append(f"{name} {_rounded(given)}, not {_rounded(trained)}")
        if differences and not allow_mismatch:
            raise InputError(
                f"{store.path} differs from the model's training data: {'; '.join(differences)}. "
                "Pass --allow-mismatch to use it anyway."
            )


def _rounded(values: float | list[float]) -> str:
    return ", ".join(f"{value:.6g}" for value in np.atleast_1d(values))


class WeightsMetadata(Versioned):
    """The `eddyline` entry in the header of a safetensors file."""

    recipe: Json
    data: DataDescription
    #: What the method fitted to the data at the run's first start, besides the tensors: its `Model.fitted`.
    fitted: Json = Field(default={})
    step: int = 0
    #: Of the model's tensors.
    digest: str = ""
    #: See `hpc.engine.identity.experiment`. Version 1 has none.
    experiment: str | None = None
    #: False if the weights, or those that they started from, were trained on frames that nothing here identifies.
    frames_known: bool = True
    #: How version 1 recorded the training frames: [start, stop) spans, by the old digest of their store.
    seen: dict[str, list[tuple[int, int]]] = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, document: Any) -> Any:
        """Version 1 kept what a method had fitted among the description of the data."""
        if not isinstance(document, dict) or document.get("eddyline_format") != 1:
            return document
        fitted = {key: value for key, value in document["data"].items() if key not in DataDescription.model_fields}
        data = {key: value for key, value in document["data"].items() if key not in fitted}
        return document | {"data": data, "fitted": fitted, "frames_known": bool(document["seen"])}


def read_metadata(path: Path) -> WeightsMetadata:
    """The metadata of a weights file, without reading its tensors."""
    try:
        with safe_open(path, "numpy") as file:
            return WeightsMetadata.from_json(json.loads(file.metadata()["eddyline"]), path)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not Eddyline's; `eddyline import` reads other checkpoints"
        ) from error


def read_trained_frames(path: Path) -> np.ndarray:
    """The sorted uint64 digests of the frames that a weights file was trained on. Version 1 has none."""
    with safe_open(path, "numpy") as file:
        if TRAINED_FRAMES not in file.keys():  # noqa: SIM118 (it is not a mapping)
            return np.empty(0, np.uint64)
        return file.get_tensor(TRAINED_FRAMES).view(np.uint64)
