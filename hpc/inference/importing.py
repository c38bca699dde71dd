"""Turns another code base's checkpoint into a run."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from datastore import InputError, Store
from datastore.common import atomic_io
from datastore.convert.readers.snapshots import load_torch
from hpc.engine import card
from hpc.engine.run import FORMAT_VERSION, Run
from hpc.engine.weights import load_strictly, read_weights, write_weights
from hpc.methods import offering, parse_recipe


def import_checkpoint(path: Path, out: Path, store: Store | None, stats: Path | None) -> dict[str, Any]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new --out.")
    checkpoint = load_torch(path)
    importers = offering("importer")
    for entry in importers:
        if found := entry["importer"](checkpoint, store, stats):
            break
    else:
        raise InputError(
            f"{path} is not a checkpoint of any method that imports: {', '.join(e.name for e in importers)}"
        )
    values = {
        "method": entry.name,
        "description": f"Imported from {path.name}",
        "train": {"steps": 1},
        **found.sections,
    }
    recipe = parse_recipe(values, str(path))
    data = (card.describe(store) if store else found.data) | found.facts
    model = entry["model"](recipe, data)
    load_strictly(model, found.weights, path)
    about = {"eddyline_format": FORMAT_VERSION, "recipe": recipe.model_dump()}
    with atomic_io.replacing(out.resolve()) as scratch:
        run = Run(scratch)
        atomic_io.write_text(run.config, OmegaConf.to_yaml(about["recipe"]))
        atomic_io.write_json(run.record_file, about | {"store": store and str(store.path.resolve()), "steps": 0})
        write_weights(run.weights, model.state_dict(), about | {"data": data, "step": 0, "seen": {}})
        for name, tensor in read_weights(run.weights).items():
            if not torch.equal(tensor, found.weights[name].to(tensor.dtype)):
                raise InputError(f"{path}: {name} holds NaN, or did not survive the import unchanged")
    return {"run": str(out), "method": entry.name, "tensors": len(found.weights), "notes": found.notes}
