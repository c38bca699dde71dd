"""Trained weights, and the model that they rebuild."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import InputError, Store
from datastore.common.settings import flatten
from hpc.engine import identity, plugins
from hpc.engine.config import Recipe
from hpc.engine.metadata import Json, read_metadata
from hpc.engine.placement import Placement
from hpc.engine.run import parse_reference, run_holding, weights_file
from hpc.methods import method, parse_recipe

if TYPE_CHECKING:
    import torch

    from hpc.engine.model import Model

_ENGINE_KEYS = ("engine.precision", "engine.device")


def with_inference_settings(recipe: Json, overrides: Json) -> Recipe:
    """A stored recipe with changes that are possible after training. `evaluate.` may be left off a key."""
    values = {**recipe, "evaluate": dict(recipe["evaluate"]), "engine": recipe["engine"] | {"device": "auto"}}
    for key, value in flatten(dict(overrides)).items():
        section, _, name = key.rpartition(".")
        if section not in ("", "evaluate") and key not in _ENGINE_KEYS:
            known = ", ".join([*recipe["evaluate"], *_ENGINE_KEYS])
            raise InputError(f"{key} cannot change after training. These can: {known}")
        values[section or "evaluate"][name] = value
    return parse_recipe(values, "settings")


class Trained:
    """The weights that RUN, RUN:best, RUN:last, RUN:step-N or a file's name means. Only `model` imports torch."""

    def __init__(self, reference: str, overrides: Json | None = None) -> None:
        self.run, self.choice = parse_reference(reference)
        self.file = weights_file(reference)
        self.metadata = read_metadata(self.file)
        holder = run_holding(self.file)
        self._run_folder = holder.path if holder else None
        with plugins.never_from(self._run_folder):
            self.method = method(self.metadata.recipe.get("method"))
            #: The recipe as it was trained, and with the overrides.
            self.recorded = parse_recipe(self.metadata.recipe, str(self.file))
            self.recipe = with_inference_settings(self.recorded.model_dump(), overrides or {})

    def provenance(self) -> dict[str, Any]:
        """What an output of the model depends on, besides its own settings."""
        return {"weights": self.metadata.digest, "precision": self.recipe.engine.precision}

    def store(self, path: Path | None, allow_mismatch: bool = False) -> Store:
        """The store at `path`, or else the one that the run was trained on."""
        if path is None and self.run.path.is_file():
            raise InputError(f"{self.run.path} is a weights file, which does not say where its store is. Pass --store.")
        where = path or self.run.record.store
        if where is None:
            raise InputError(f"{self.run.path} was imported without a store. Pass --store.")
        store = Store(where)
        self.metadata.data.check(store, allow_mismatch)
        return store

    def store_notes(self, store: Store) -> list[str]:
        """Says so if the store lies where the run's own did, but is no longer what the run was trained on."""
        if not self.run.exists() or self.run.record.store != str(store.path.resolve()):
            return []
        changes = identity.store_changes(self.run.record, store)
        return [f"{store.path} has changed since this run was trained on it ({'; '.join(changes)})."] if changes else []

    def model(
        self,
        device: "str | int | torch.device | None" = None,
        precision: "str | torch.dtype | None" = None,
        placement: Placement | None = None,
    ) -> "Model":
        """The model, ready for inference. A command passes its `placement`, so that each rank takes its own GPU."""
        from hpc.engine.devices import choose_device, choose_dtype
        from hpc.engine.weights import load_strictly, read_weights

        where = choose_device(self.recipe.engine.device if device is None else device, placement)
        dtype = choose_dtype(precision or self.recipe.engine.precision, where)
        with plugins.never_from(self._run_folder):
            model = self.method.model(self.recipe, self.metadata.data, self.metadata.fitted)
        load_strictly(model, read_weights(self.file), self.file)
        if read_metadata(self.file) != self.metadata:
            raise InputError(f"training replaced {self.file} just now. Try again, or name a fixed RUN:step-N.")
        model.compute_dtype = dtype
        return model.to(where).eval().requires_grad_(False)
