"""Trained weights, and the model that they rebuild."""

from pathlib import Path
from typing import Any

from datastore import InputError, Store
from datastore.common.settings import flatten
from hpc.engine.card import check_store
from hpc.engine.run import parse_reference, read_card, weights_file
from hpc.methods import method, parse_recipe

_ENGINE_KEYS = ("engine.precision", "engine.device")


def with_inference_settings(recipe: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """A recipe with changes that are possible after training. `evaluate.` may be left off a key."""
    values = recipe | {"evaluate": dict(recipe["evaluate"]), "engine": recipe["engine"] | {"device": "auto"}}
    for key, value in flatten(overrides).items():
        section, _, name = key.rpartition(".")
        if section not in ("", "evaluate") and key not in _ENGINE_KEYS:
            known = ", ".join([*recipe["evaluate"], *_ENGINE_KEYS])
            raise InputError(f"{key} cannot change after training. These can: {known}")
        values[section or "evaluate"][name] = value
    return parse_recipe(values, "settings")


class Trained:
    """Opens without torch; `model` imports it."""

    def __init__(self, reference: str, overrides: dict[str, Any] | None = None) -> None:
        self.run, self.choice = parse_reference(reference)
        self.file = weights_file(reference)
        self.card = read_card(self.file)
        self.method = method(self.card["recipe"]["method"])
        recorded = parse_recipe(self.card["recipe"], str(self.file)).model_dump()
        self.recipe = with_inference_settings(recorded, overrides or {})

    def provenance(self) -> dict[str, str]:
        """What an output of the model depends on, besides its own settings."""
        return {"weights": self.card["digest"], "precision": self.recipe.engine.precision}

    def store(self, path: Path | None, allow_mismatch: bool = False) -> Store:
        """The store at `path`, or else the one that the run was trained on."""
        if path is None and not self.run.record["store"]:
            raise InputError(f"{self.run.path} was imported without a store. Pass --store.")
        store = Store(path or self.run.record["store"])
        check_store(self.card["data"], store, allow_mismatch)
        return store

    def model(self, device: str | None = None, precision: str | None = None, local_rank: int = 0) -> Any:
        from hpc.engine.devices import choose_device, choose_dtype
        from hpc.engine.weights import load_strictly, read_weights

        model = self.method["model"](self.recipe, self.card["data"])
        load_strictly(model, read_weights(self.file), self.file)
        if read_card(self.file) != self.card:
            raise InputError(f"training replaced {self.file} just now. Try again, or name a fixed RUN:step-N.")
        where = choose_device(device or self.recipe.engine.device, local_rank)
        model.compute_dtype = choose_dtype(precision or self.recipe.engine.precision, where)
        return model.to(where).eval().requires_grad_(False)
