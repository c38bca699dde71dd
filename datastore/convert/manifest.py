"""All of a store but its fields: the small arrays beside them, and the group's metadata that marks it as whole."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datastore.common.atomic_io import write_json
from datastore.common.errors import InputError
from datastore.convert.selection import Selection
from datastore.convert.source import Layout
from datastore.convert.summaries import Receipt, Summary
from datastore.format import splits
from datastore.format.digests import array_digest
from datastore.format.metadata import Provenance, StoreMetadata, axis_names
from datastore.format.shards import ShardedArray
from datastore.format.store import Store, split_attributes

_BY_TIME, _STRATIFIED, _FROM_SOURCE = "by time, 70/15/15", "stratified, 70/15/15", "as the source gives them"


class Variable(NamedTuple):
    """A small array, with what xarray needs to show it."""

    dimensions: tuple[str, ...]
    values: np.ndarray
    unit: str | None = None


def plan_fields(folder: Path, layout: Layout, shard_bytes: int | None, compress: bool) -> ShardedArray:
    """The array `fields` of a new store."""
    return ShardedArray.plan(
        folder / "fields",
        (layout.frames, len(layout.channels), *layout.space),
        layout.dtype,
        ("frame", "channel", *axis_names(len(layout.space))),
        shard_bytes=shard_bytes,
        compress=compress,
        attributes={"coordinates": " ".join(_per_frame(layout))},
    )


def variables(layout: Layout, summary: Summary) -> dict[str, Variable]:
    """Every array of a store but `fields` and `constants`."""
    found = _per_frame(layout) | {"channel": Variable(("channel",), np.array(layout.channels, "T"))}
    found |= {axis.name: Variable((axis.name,), axis.points, axis.unit) for axis in layout.axes()}
    if layout.constants:
        found["constant"] = Variable(("constant",), np.array([field.name for field in layout.constants], "T"))
    if layout.space:  # for points, these would be several times the size of the points themselves
        found["frame_digest"] = Variable(("frame",), summary.digests)
        found["frame_mean"] = Variable(("frame", "channel"), summary.moments.mean)
        found["frame_variance"] = Variable(("frame", "channel"), summary.moments.variance)
        if summary.masked:
            found["frame_count"] = Variable(("frame", "channel"), summary.moments.known)
    return found


def write_whole(array: ShardedArray, values: np.ndarray) -> None:
    """Writes every shard of an array, and notes their digests in it."""
    array.digests = [array.write(shard, values[array.box(shard)]) for shard in range(array.shards)]


def write_constants(array: ShardedArray, selection: Selection) -> Summary:
    """Writes every trajectory's constant fields, a shard at a time, and notes the shards' digests in `array`."""
    layout, receipts = selection.layout, []
    for shard in range(array.shards):
        runs = array.frames(shard)
        values = np.stack([selection.read_constants(run, array.box(shard)[2:]) for run in runs])
        summary = Summary.of(values, array, shard)
        if problem := summary.problem(values, layout.masked):
            raise InputError(
                f"the constant field {layout.constants[problem.channel].name} of trajectory {runs[problem.frame]} "
                f"holds {problem.what}"
            )
        receipts.append(Receipt(array.write(shard, values), summary))
    array.digests = [receipt.file_digest for receipt in receipts]
    return Summary.joined([receipt.summary for receipt in receipts], array)


def commit(
    fields: ShardedArray, selection: Selection, receipts: list[Receipt], provenance: Provenance, old: Store | None
) -> list[str]:
    """Finishes a store whose fields are all written, and that will replace `old`. Returns notes for the user."""
    folder, layout = fields.path.parent, selection.layout
    fields.digests = [receipt.file_digest for receipt in receipts]
    summary = Summary.joined([receipt.summary for receipt in receipts], fields)
    arrays, constants = {"fields": fields}, None
    for name, (dimensions, values, unit) in variables(layout, summary).items():
        attributes = {"units": unit} if unit else {}
        arrays[name] = ShardedArray.plan(folder / name, values.shape, values.dtype, dimensions, attributes=attributes)
        write_whole(arrays[name], values)
    if layout.constants:
        shape = (max(1, len(layout.trajectories)), len(layout.constants), *layout.space)
        dimensions = ("run", "constant", *axis_names(len(layout.space)))
        arrays["constants"] = ShardedArray.plan(
            folder / "constants", shape, np.float32, dimensions, compress=fields.compressed
        )
        constants = write_constants(arrays["constants"], selection)
    divided, split_origin, notes = _choose_splits(layout, old)
    meta = StoreMetadata(
        kind=layout.kind,
        channels=layout.describe_channels(),
        constants=layout.constants,
        axes=layout.axes(),
        masked=summary.masked or (constants is not None and constants.masked),
        transposition=layout.transposition,
        dt=layout.dt,
        time_unit=layout.time_unit,
        trajectories=layout.trajectories,
        classes=layout.classes,
        parameters=layout.parameters,
        **split_attributes(divided, split_origin, arrays),
        values_digest=array_digest(summary.digests),
        constants_digest=None if constants is None else array_digest(constants.digests),
        manifest={name: list(array.digests) for name, array in arrays.items()},
        provenance=provenance,
    )
    _write_group(folder, meta, arrays.values())
    return notes


def _per_frame(layout: Layout) -> dict[str, Variable]:
    found = {}
    if layout.time is not None:
        found["time"] = Variable(("frame",), np.asarray(layout.time, np.float64), layout.time_unit)
    if lengths := [len(trajectory.frames) for trajectory in layout.trajectories]:
        found["trajectory"] = Variable(("frame",), np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))
    if layout.label is not None:
        found["label"] = Variable(("frame",), layout.label)
    return found


def _choose_splits(layout: Layout, old: Store | None) -> tuple[splits.Splits, str, list[str]]:
    """The splits that the user gave the old store if they still fit, and else the default; their origin; and notes."""
    notes = []
    if old is not None and old.meta.split_origin not in (_BY_TIME, _STRATIFIED, _FROM_SOURCE):
        origin = old.meta.split_origin
        if _same_frames(layout, old):
            return {name: old.split(name) for name in old.meta.splits}, origin, [f"Kept the splits ({origin})."]
        notes.append(f"The old splits ({origin}) do not fit the new frames. Set them again with `eddyline data split`.")
    if layout.splits is not None:
        return layout.splits, _FROM_SOURCE, notes
    if layout.kind == "images" or (layout.label is not None and not layout.trajectories):
        return splits.stratified(layout.frames, layout.label), _STRATIFIED, notes
    whole = [trajectory.frames for trajectory in layout.trajectories] or [range(layout.frames)]
    return splits.by_time(whole), _BY_TIME, notes


def _same_frames(layout: Layout, old: Store) -> bool:
    """Whether each frame has the same place as in `old`: the same trajectory, with the same parameters, and label."""
    new = layout.trajectories
    if (layout.kind, layout.frames, len(new)) != (old.kind, len(old), len(old.meta.trajectories)):
        return False
    for ours, theirs in zip(new, old.meta.trajectories, strict=True):
        shared = ours.parameters.keys() & theirs.parameters.keys()
        if ours.frames != theirs.frames or any(ours.parameters[key] != theirs.parameters[key] for key in shared):
            return False
    try:
        labels = old.per_frame("label")
    except InputError:  # the old store is damaged, which may be why it is being replaced
        return False
    return labels is None or layout.label is None or np.array_equal(labels, layout.label)


def _write_group(folder: Path, meta: StoreMetadata, arrays: Iterable[ShardedArray]) -> None:
    """zarr makes the group's document in memory, so that it can appear on disk whole, and last."""
    import zarr
    from zarr.buffer.cpu import Buffer

    files: dict[str, Any] = {}
    for array in arrays:
        array.write_metadata()
        files[f"{array.path.name}/zarr.json"] = Buffer.from_bytes(json.dumps(array.metadata).encode())
    group = zarr.create_group(zarr.storage.MemoryStore(files))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # xarray wants it, though the specification lacks it
        zarr.consolidate_metadata(group.store)
    document = json.loads(files["zarr.json"].to_bytes())
    write_json(folder / "zarr.json", document | {"attributes": meta.model_dump(mode="json")})
