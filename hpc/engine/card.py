"""What a model knows about the data that it was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.format.splits import starts


def describe(store: Store) -> dict[str, Any]:
    keys = ("kind", "channels", "roles", "spacing", "periodic", "dt", "classes", "transposition")
    return {key: store.attrs[key] for key in keys} | {"space": list(store.space)}


def check_store(data: dict[str, Any], store: Store, insist: bool) -> None:
    """Refuses a store whose channels, spacing or time step differ from those of training."""
    # A model that picks its channels by name does not mind others beside them.
    channels = [name for name in data["channels"] if name in store.channels] if data.get("by_name") else store.channels
    if len(data["channels"]) != len(channels) or data["kind"] != store.kind:
        raise InputError(
            f"{store.path} holds {store.kind} with channels {store.channels}, but the model takes "
            f"{data['kind']} with channels {data['channels']}"
        )
    differences = [f"channels {store.channels}, not {data['channels']}"] * (channels != data["channels"])
    for key, name in (("spacing", "spacing"), ("dt", "time step")):
        ours, theirs = data[key], store.attrs[key]
        if ours is not None and theirs is not None and not np.allclose(ours, theirs, rtol=1e-3, atol=0):
            differences.append(f"{name} {np.round(theirs, 6)}, not {np.round(ours, 6)}")
    if differences and not insist:
        raise InputError(
            f"{store.path} differs from the model's training data: {'; '.join(differences)}. "
            "Pass --allow-mismatch to use it anyway."
        )


def with_training_frames(seen: dict[str, Any], store: Store, split: str) -> dict[str, Any]:
    """`seen` maps a store's content digest to the [start, stop) spans that the weights have been trained on."""
    content = store.attrs["content"]
    frames = starts([*store.split(split), *(range(*span) for span in seen.get(content, []))], 1)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
    return seen | {content: [[int(run[0]), int(run[-1]) + 1] for run in runs]}


def in_sample(seen: dict[str, Any], store: Store, split: str, scored: Sequence[range]) -> bool:
    """Whether any scored frame was trained on. Of a store that the weights never met, only `train` is suspect."""
    if store.attrs["content"] not in seen:
        return split == "train"
    trained = [range(*span) for span in seen[store.attrs["content"]]]
    return bool(np.isin(starts(scored, 1), starts(trained, 1)).any())
