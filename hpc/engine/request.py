"""A request to train, and the checks that need no torch: is it sound, and does it continue what the folder holds?"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from datastore import InputError, Store
from datastore.common.atomic_io import PARTIAL
from datastore.common.settings import flatten
from hpc.engine import card
from hpc.engine.config import Recipe
from hpc.engine.run import FORMAT_VERSION, Run, parse_reference, read_card, weights_file


def require(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}. In Eddyline's source folder, run: pip install '.[{extra}]'")


def check_extras(recipe: Recipe) -> None:
    if recipe.engine.backend == "deepspeed":
        require("deepspeed", "deepspeed", "engine.backend=deepspeed")
    if recipe.engine.wandb:
        require("wandb", "wandb", "engine.wandb")


@dataclass
class Request:
    recipe: Recipe
    store: Store
    run: Run
    init: str | None = None
    overwrite: bool = False
    allow_mismatch: bool = False
    profile: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        self.total = self.recipe.total_steps(self.store)
        check_extras(self.recipe)

    def record(self) -> dict[str, Any]:
        return {
            "eddyline_format": FORMAT_VERSION,
            "recipe": self.recipe.model_dump(),
            "store": str(self.store.path.resolve()),
            "identity": self.store.version_1_identity(),
            "init": self._init_name(),
            "steps": self.total,
        }

    def _init_name(self) -> str | None:
        if self.init is None:
            return None
        run, choice = parse_reference(self.init)
        return f"{run.path.resolve()}:{choice or 'last'}"

    def continues(self) -> bool:
        """Whether the folder holds earlier progress of this same run. Raises InputError if it holds anything else."""
        run = self.run
        if not run.record_file.exists():
            ours = run.path.is_dir() and all(p.name.startswith((PARTIAL, ".lock")) for p in run.path.iterdir())
            if run.path.exists() and not ours:
                raise InputError(f"{run.path} exists and is not a run. Choose a new --out.")
            return False
        if self.init and parse_reference(self.init)[0].path.resolve() == run.path.resolve():
            raise InputError(f"--init and --out are both {run.path}. Leave out --init to continue it.")
        if self.overwrite or not (run.steps() or run.weights.exists()):
            return False
        before, now = run.record, self.record()
        if not before["steps"]:
            raise InputError(f"{run.path} holds imported weights. Train into a new --out, with --init {run.path}.")
        old = flatten(type(self.recipe).model_validate(before["recipe"]).model_dump()) if self._same_method() else {}
        old |= {"method": before["recipe"]["method"], **flatten(before["identity"], "store."), "--init": before["init"]}
        new = flatten(now["recipe"]) | flatten(now["identity"], "store.") | {"--init": now["init"] or before["init"]}
        fixed = [key for key in old if key not in Recipe.free and key.partition(".")[0] not in Recipe.free]
        if changed := [f"{key}: {old[key]} -> {new.get(key)}" for key in fixed if old[key] != new.get(key)]:
            raise InputError(
                f"{run.path} holds a different run ({'; '.join(changed)}). Choose a new --out (with --init "
                f"{run.path}:last to start from its weights), or pass --overwrite to discard it."
            )
        if self.total < (done := max(run.steps(), default=0)):
            raise InputError(f"{run.path} has already taken {done} steps, more than the {self.total} asked for")
        return True

    def _same_method(self) -> bool:
        return self.run.record["recipe"]["method"] == self.recipe.method

    def initial_weights(self) -> tuple[Path, Path] | None:
        """The files that --init names: the weights and their EMA."""
        if self.init is None:
            if self.recipe.train.needs_init:
                raise InputError("this recipe is a second stage. Pass --init RUN, or set train.needs_init=false.")
            return None
        source, choice = parse_reference(self.init)
        if source.path.is_file() or not source.record["steps"]:
            files = (weights_file(self.init),) * 2
        else:
            step = source.resolve(choice or "last")
            if choice is None and step < source.record["steps"]:
                raise InputError(
                    f"{source.path} has finished {step} of {source.record['steps']} steps. Let it finish, or write "
                    f"--init {source.path}:last."
                )
            files = (source.checkpoint(step) / "model.safetensors", source.averaged(step))
        card.check_store(read_card(files[0])["data"], self.store, self.allow_mismatch)
        return files[0], files[1]
