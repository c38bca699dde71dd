"""The description of a store: its per-frame arrays, and the group metadata that marks it as finished."""

from importlib.metadata import version
from typing import Any

import numpy as np
import xxhash

from datastore.common.atomic_io import value_digest, write_json
from datastore.convert.source import Layout
from datastore.format import splits
from datastore.format.shards import ShardedArray
from datastore.format.statistics import frame_moments
from datastore.format.store import FORMAT_VERSION, Store, split_attributes
from datastore.format.verify import faults


def _labels(layout: Layout) -> dict[str, np.ndarray]:
    lengths = [len(range(*entry["frames"])) for entry in layout.trajectories]
    trajectory = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths) if lengths else None
    arrays = {"time": layout.time, "trajectory": trajectory, "label": layout.label}
    return {name: values for name, values in arrays.items() if values is not None}


def _write_whole(array: ShardedArray, values: np.ndarray) -> list[str]:
    spans = map(array.frames, range(array.shards))
    return [array.write(shard, [values[span.start : span.stop]]) for shard, span in enumerate(spans)]


def commit(fields: ShardedArray, layout: Layout, receipts: list[dict[str, Any]], provenance: dict[str, Any]) -> None:
    """Finishes a store whose shards are all written."""
    folder = fields.path.parent
    mean, variance = (np.concatenate([receipt[key] for receipt in receipts]) for key in ("mean", "variance"))
    manifest = {"fields": [str(receipt["digest"]) for receipt in receipts]}
    metadata = {"fields": fields.write_metadata()}
    for name, values in (_labels(layout) | {"frame_mean": mean, "frame_variance": variance}).items():
        array = ShardedArray.plan(folder / name, values.shape, values.dtype)
        manifest[name], metadata[name] = _write_whole(array, values), array.write_metadata()
    if layout.splits is None:
        whole = [range(*entry["frames"]) for entry in layout.trajectories] or [range(layout.frames)]
        divided = split_attributes(splits.by_time(whole), "by time, 70/15/15", mean, variance)
    else:
        divided = split_attributes(layout.splits, "as the source gives them", mean, variance)
    # Rounded moments identify the values however they are sharded, and whichever processor summed them.
    moments = xxhash.xxh3_64_hexdigest(np.stack([mean, variance]).astype("<f4").tobytes())
    attributes = {
        "eddyline_format": FORMAT_VERSION,
        "kind": layout.kind,
        "channels": layout.channels,
        "roles": layout.roles(),
        "spacing": layout.spacing,
        "periodic": [period is not None for period in layout.periods or []],
        "transposition": layout.transposition,
        "dt": layout.dt,
        "trajectories": layout.trajectories,
        "classes": layout.classes,
        "parameters": layout.parameters,
        **divided,
        "content": value_digest([moments, layout.transposition, manifest.get("label"), manifest.get("trajectory")]),
        "manifest": manifest,
        "provenance": provenance | {"format": layout.format, "notes": layout.notes, "version": version("eddyline")},
    }
    consolidated = {"kind": "inline", "must_understand": False, "metadata": metadata}
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes, "consolidated_metadata": consolidated}
    write_json(folder / "zarr.json", group)


def repair(store: Store, layout: Layout) -> None:
    """Writes any damaged per-frame array or array metadata again. The fields must be whole."""
    arrays = _labels(layout)
    for array in store.arrays.values():
        array.write_metadata()
    for name in {fault.array for fault in faults(store, skip="fields")}:
        if name not in arrays:
            spans = map(store.fields.frames, range(store.fields.shards))
            moments = np.concatenate([frame_moments(store.read(span.start, span.stop)) for span in spans], axis=1)
            arrays["frame_mean"], arrays["frame_variance"] = moments
        _write_whole(store.arrays[name], arrays[name])
