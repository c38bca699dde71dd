"""When two runs are the same experiment, and whether weights have seen a frame. It imports no torch.

A run is known by its recipe, its data, the weights that it started from and its length. Leave out the seed, and that
is its *experiment*: the runs of one experiment may be averaged, and no others. A frame is known by a digest of its
values, in whatever store it lies.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datastore import InputError, Store
from datastore.common.atomic_io import value_digest
from datastore.format.metadata import StoreIdentity
from datastore.format.splits import starts
from hpc.engine.config import fixed_settings
from hpc.engine.metadata import Json, read_metadata, read_trained_frames
from hpc.engine.run import Parent, Run, RunRecord, parse_reference, run_holding


def definition(record: RunRecord, visited: Collection[str] = ()) -> str:
    """A digest of a run's recipe, data and parent, without any seed. It stays the same for the run's life."""
    if record.definition:
        return record.definition
    settings = fixed_settings(record.recipe)
    settings.pop("seed", None)
    parent = record.parent.experiment if record.parent else _named_parent(record, visited)
    return value_digest([settings, record.model_dump()["identity"], parent])


def experiment(record: RunRecord) -> str:
    """A digest that the runs share which differ only in their seeds, and in those of the runs before them."""
    return value_digest([definition(record), record.steps])


def _named_parent(record: RunRecord, visited: Collection[str]) -> str | None:
    """Version 1 recorded only the name of a parent, which says no more than what now lies there."""
    if record.init is None:
        return None
    run, choice = parse_reference(record.init)
    if not run.exists() or record.init in visited:
        return record.init
    return value_digest([definition(run.record, {*visited, record.init}), run.record.steps, choice])


def weights_experiment(weights: Path, choice: str | None) -> str:
    """A digest that weights share which come from one experiment, chosen in the same way after as many steps.

    Each seed finds its best at another step, so what counts is how far the run had got, unless a step was named.
    """
    metadata, run = read_metadata(weights), run_holding(weights)
    if run is None or not run.exists() or not run.record.steps:
        return value_digest([metadata.experiment or metadata.digest, metadata.step])
    published = weights.name == run.weights.name
    if choice == "best" or (choice is None and published):
        return value_digest([experiment(run.record), "best", max(run.steps(), default=run.record.steps)])
    return value_digest([experiment(run.record), metadata.step])


def parent_of(weights: Path, choice: str | None) -> Parent:
    """What a run records of the weights that it starts from."""
    metadata = read_metadata(weights)
    return Parent(digest=metadata.digest, experiment=weights_experiment(weights, choice), step=metadata.step)


def changes(old: Json, new: Json, prefix: str = "") -> list[str]:
    """Each key whose value differs, as "key: old -> new"."""
    keys = {**old, **new}
    return [f"{prefix}{key}: {old.get(key)} -> {new.get(key)}" for key in keys if old.get(key) != new.get(key)]


def metadata_digest(store: Store) -> str:
    """Of all that a store says of itself, the digests of its files included."""
    return value_digest(store.meta.model_dump(mode="json"))


def store_changes(record: RunRecord, store: Store) -> list[str]:
    """How a store differs from the one that a run recorded, if it recorded one."""
    if record.store_metadata == metadata_digest(store):
        return []
    if isinstance(record.identity, StoreIdentity):
        return changes(record.identity.model_dump(), store.identity().model_dump(), "store.")
    return changes(record.identity, store.version_1_identity(), "store.") if record.identity else []


class TrainedFrames(NamedTuple):
    """The frames that weights were trained on, by those before them too."""

    #: Sorted, as uint64.
    digests: np.ndarray
    #: False if there are more, which nothing identifies: those of imported weights, for example.
    complete: bool


def trained_frames(weights: Path, store: Store) -> TrainedFrames:
    """Those of a weights file.

    Version 1 recorded places in a store instead. Those are looked up in `store`, or else in the run's own.
    """
    metadata = read_metadata(weights)
    digests, known = [read_trained_frames(weights)], metadata.frames_known
    for content, spans in metadata.seen.items():
        holder = store if store.version_1_content == content else _own_store(run_holding(weights))
        if holder is not None and holder.version_1_content == content:
            digests.append(frame_digests(holder, [range(*span) for span in spans]))
        else:
            known = False
    return TrainedFrames(np.unique(np.concatenate(digests)), known)


def frames_after_training(origin: Path | None, store: Store, spans: Sequence[range]) -> TrainedFrames:
    """Those of weights that start from the file `origin`, or from nothing, and train on `spans` of a store."""
    digests = frame_digests(store, spans)
    if origin is None:
        return TrainedFrames(digests, True)
    before = trained_frames(origin, store)
    return TrainedFrames(np.union1d(before.digests, digests), before.complete)


def _own_store(run: Run | None) -> Store | None:
    try:
        return Store(run.record.store) if run and run.record.store else None
    except InputError:
        return None


def frame_digests(store: Store, spans: Sequence[range]) -> np.ndarray:
    """The sorted, distinct digests of the frames in `spans`."""
    return np.unique(store.frame_digests(starts(spans, 1)))


def in_sample(weights: Path, store: Store, split: str, scored: Sequence[range]) -> bool:
    """Whether any scored frame was trained on. Where that cannot be known, a split named `train` is suspect."""
    digests, known = trained_frames(weights, store)
    return bool(np.isin(frame_digests(store, scored), digests).any()) or (not known and split == "train")
