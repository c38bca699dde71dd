"""Turns another code base's checkpoint into a run."""

from pathlib import Path

import torch

from datastore import InputError, Store
from datastore.common import atomic_io
from datastore.convert.readers.snapshots import load_torch
from datastore.format.metadata import Record
from hpc.engine import identity, run_files
from hpc.engine.metadata import WeightsMetadata
from hpc.engine.method import Imported
from hpc.engine.run import Run, RunRecord
from hpc.engine.weights import load_strictly, read_weights, tensors_of, write_weights
from hpc.methods import all_methods, method, parse_recipe


class ImportSummary(Record):
    """What `import` reports."""

    run: str
    method: str
    tensors: int
    notes: list[str]


def _recognise(path: Path, store: Store | None, stats: Path | None) -> tuple[str, Imported]:
    checkpoint = load_torch(path)
    for name, entry in all_methods().items():
        if imported := entry.import_checkpoint(checkpoint, store, stats):
            return name, imported
    raise InputError(f"{path} is not a checkpoint of any method that imports: FlowRefiner's, or RealPDE's FNO")


def import_checkpoint(path: Path, out: Path, store: Store | None, stats: Path | None) -> ImportSummary:
    """Writes the run `out`. `store` holds the data that the weights were trained on, and `stats` its statistics."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new --out.")
    name, imported = _recognise(path, store, stats)
    values = {"method": name, "description": f"Imported from {path.name}", "train": {"steps": 1}, **imported.sections}
    recipe = parse_recipe(values, str(path))
    model = method(name).model(recipe, imported.data, imported.fitted)
    load_strictly(model, imported.weights, path)
    settings = recipe.model_dump(mode="json")
    record = RunRecord(
        recipe=settings,
        store=str(store.path.resolve()) if store else None,
        identity=store.identity() if store else None,
        steps=0,
    )
    metadata = WeightsMetadata(recipe=settings, data=imported.data, fitted=imported.fitted, frames_known=False)
    # Naming a store says that the weights were trained on it, so its training split is in-sample wherever it is copied.
    frames = identity.frame_digests(store, store.split("train")) if store else None
    with atomic_io.replacing(out.resolve()) as scratch:
        run = Run(scratch)
        run_files.write_record(run, record)
        write_weights(run.weights, tensors_of(model), metadata, frames)
        for key, tensor in read_weights(run.weights).items():
            if not torch.equal(tensor, imported.weights[key].to(tensor.dtype)):
                raise InputError(f"{path}: {key} holds NaN, or did not survive the import unchanged")
        if imported.ema:
            load_strictly(model, imported.ema, path)
            write_weights(run.imported_ema, tensors_of(model), metadata, frames)
    return ImportSummary(run=str(out), method=name, tensors=len(imported.weights), notes=imported.notes)
