"""The description of a store: its per-frame arrays, and the group metadata that marks it as finished."""

from importlib.metadata import version
from typing import Any

import numpy as np

from datastore.common.atomic_io import write_json
from datastore.convert.source import Layout
from datastore.format import splits
from datastore.format.digests import array_digest
from datastore.format.metadata import StoreMetadata, Trajectory
from datastore.format.shards import ShardedArray
from datastore.format.statistics import frame_moments
from datastore.format.store import Store, split_attributes
from datastore.format.verify import faults


def _labels(layout: Layout) -> dict[str, np.ndarray]:
    lengths = [len(Trajectory.model_validate(entry).frames) for entry in layout.trajectories]
    trajectory = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths) if lengths else None
    arrays = {"time": layout.time, "trajectory": trajectory, "label": layout.label}
    return {name: values for name, values in arrays.items() if values is not None}


def _write_whole(array: ShardedArray, values: np.ndarray) -> list[str]:
    spans = map(array.frames, range(array.shards))
    return [array.write(shard, [values[span.start : span.stop]]) for shard, span in enumerate(spans)]


def commit(fields: ShardedArray, selection: Any, receipts: list[dict[str, Any]], provenance: dict[str, Any]) -> None:
    """Finishes a store whose shards are all written."""
    folder, layout = fields.path.parent, selection.layout
    known, mean, variance, frames = (
        np.concatenate([r[key] for r in receipts]) for key in ("known", "mean", "variance", "frames")
    )
    manifest = {"fields": [str(receipt["digest"]) for receipt in receipts]}
    metadata, arrays = {"fields": fields.write_metadata()}, {"fields": fields}
    masked = bool((known < np.prod(layout.space)).any())
    small = _labels(layout) | {"frame_mean": mean, "frame_variance": variance, "frame_digest": frames}
    if masked:
        small["frame_count"] = known
    if layout.constants:
        small["constants"] = np.stack([selection.read_constants(i) for i in range(max(1, len(layout.trajectories)))])
    for name, values in small.items():
        array = arrays[name] = ShardedArray.plan(folder / name, values.shape, values.dtype)
        manifest[name], metadata[name] = _write_whole(array, values), array.write_metadata()
    runs = list(map(Trajectory.model_validate, layout.trajectories))
    if layout.splits is None:
        whole = [run.frames for run in runs] or [range(layout.frames)]
        divided = split_attributes(splits.by_time(whole), "by time, 70/15/15", arrays)
    else:
        divided = split_attributes(layout.splits, "as the source gives them", arrays)
    attributes = StoreMetadata(
        kind=layout.kind,
        channels=layout.describe_channels(),
        constants=layout.constants,
        axes=layout.axes(),
        masked=masked,
        transposition=layout.transposition,
        dt=layout.dt,
        time_unit=layout.time_unit,
        trajectories=runs,
        classes=layout.classes,
        parameters=layout.parameters,
        **divided,
        values_digest=array_digest(frames),
        constants_digest=array_digest(small["constants"]) if layout.constants else None,
        manifest=manifest,
        provenance=provenance | {"format": layout.format, "notes": layout.notes, "version": version("eddyline")},
    ).model_dump(mode="json")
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
            moments = np.concatenate([frame_moments(store.read(span.start, span.stop))[1:] for span in spans], axis=1)
            arrays["frame_mean"], arrays["frame_variance"] = moments
        _write_whole(store.arrays[name], arrays[name])
