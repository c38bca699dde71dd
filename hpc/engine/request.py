"""A request to train, and the checks that need no torch: is it sound, and does it continue what the folder holds?"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from datastore import InputError, Store
from hpc.engine import identity, run_files
from hpc.engine.config import Recipe, fixed_settings
from hpc.engine.metadata import read_metadata
from hpc.engine.run import Parent, Run, RunRecord, parse_reference, weights_file


def require(module: str, extra: str, purpose: str) -> None:
    """Raises InputError, naming the extra to install, if a module is missing."""
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}. In Eddyline's source folder, run: pip install '.[{extra}]'")


def check_extras(recipe: Recipe) -> None:
    """Raises InputError if the recipe needs an extra that is not installed."""
    if recipe.engine.backend == "deepspeed":
        require("deepspeed", "deepspeed", "engine.backend=deepspeed")
    if recipe.engine.wandb:
        require("wandb", "wandb", "engine.wandb")


@dataclass(frozen=True)
class InitialWeights:
    """The files that --init names."""

    model: Path
    ema: Path
    parent: Parent


@dataclass
class Request:
    """Train `recipe` on `store` into `run`. The other fields are the options of `eddyline train`."""

    recipe: Recipe
    store: Store
    run: Run
    init: str | None = None
    overwrite: bool = False
    allow_mismatch: bool = False
    profile: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        #: The run's length in steps.
        self.total = self.recipe.total_steps(self.store)
        check_extras(self.recipe)

    def first_record(self, parent: Parent | None) -> RunRecord:
        """The run.json of a first start."""
        record = RunRecord(
            recipe=self.recipe.model_dump(mode="json"),
            store=str(self.store.path.resolve()),
            identity=self.store.identity(),
            store_metadata=identity.metadata_digest(self.store),
            init=self._init_name(),
            parent=parent,
            steps=self.total,
        )
        return record.model_copy(update={"definition": identity.definition(record)})

    def later_record(self) -> RunRecord:
        """The run.json of a start that `continues`."""
        before, store_metadata = self.run.record, identity.metadata_digest(self.store)
        return RunRecord(
            recipe=self.recipe.model_dump(mode="json"),
            store=str(self.store.path.resolve()),
            identity=before.identity if before.store_metadata == store_metadata else self.store.identity(),
            store_metadata=store_metadata,
            init=before.init,
            parent=before.parent,
            definition=identity.definition(before),
            steps=self.total,
        )

    def _init_name(self) -> str | None:
        if self.init is None:
            return None
        run, choice = parse_reference(self.init)
        return f"{run.path.resolve()}:{choice or 'last'}"

    def continues(self) -> bool:
        """Whether the folder holds earlier progress of this same run. Raises InputError if it holds anything else."""
        run = Run(self.run.path)  # read afresh, since another process may have written it meanwhile
        run_files.check_usable(run)
        if not run.exists():
            return False
        before = run.record
        if self.init and parse_reference(self.init)[0].path.resolve().is_relative_to(run.path.resolve()):
            raise InputError(f"--init and --out are both {run.path}. Leave out --init to continue it.")
        if self.overwrite or not (run.steps() or run.weights.exists()):
            run_files.check_discardable(run)
            return False
        if not before.steps:
            raise InputError(f"{run.path} holds imported weights. Train into a new --out, with --init {run.path}.")
        recipe_changes = self._recipe_changes(before)
        changes = recipe_changes + identity.store_changes(before, self.store) + self._parent_changes(before)
        if changes:
            own_recipe = f"To continue it as it was, give {run.config} as the recipe. " if recipe_changes else ""
            raise InputError(
                f"{run.path} holds a different run ({'; '.join(changes)}). {own_recipe}Choose a new --out (with --init "
                f"{run.path}:last to start from its weights), or pass --overwrite to discard it."
            )
        if self.total < (done := max(run.steps(), default=0)):
            raise InputError(f"{run.path} has already taken {done} steps, more than the {self.total} asked for")
        return True

    def _recipe_changes(self, before: RunRecord) -> list[str]:
        if before.recipe["method"] != self.recipe.method:
            return [f"method: {before.recipe['method']} -> {self.recipe.method}"]
        # Parsed again, so that a setting which is newer than the run has its default.
        old = fixed_settings(type(self.recipe).parse(before.recipe, str(self.run.record_file)).model_dump(mode="json"))
        return identity.changes(old, fixed_settings(self.recipe.model_dump(mode="json")))

    def _parent_changes(self, before: RunRecord) -> list[str]:
        if self.init is None:
            return []
        by_name = identity.changes({"--init": before.init}, {"--init": self._init_name()})
        if before.parent is None:
            return by_name
        try:
            now = self._initial_files(self.init).parent
        except InputError:  # they are gone, and a run that has begun needs nothing of them
            return by_name
        if now.digest == before.parent.digest:
            return []
        return [
            f"--init: it started from the weights {before.parent.digest} of step {before.parent.step}, and {self.init} "
            f"now means {now.digest} of step {now.step}; leave out --init to continue from the former"
        ]

    def initial_weights(self) -> InitialWeights | None:
        """What a first start begins from. Raises InputError if that is missing, or does not suit the store."""
        if self.init is None:
            if self.recipe.train.needs_init:
                raise InputError("this recipe is a second stage. Pass --init RUN, or set train.needs_init=false.")
            return None
        initial = self._initial_files(self.init)
        metadata = read_metadata(initial.model)
        if metadata.recipe["method"] != self.recipe.method:
            raise InputError(f"--init {self.init} is a {metadata.recipe['method']} model, not {self.recipe.method}")
        metadata.data.check(self.store, self.allow_mismatch)
        return initial

    @staticmethod
    def _initial_files(reference: str) -> InitialWeights:
        source, choice = parse_reference(reference)
        if source.path.is_file() or not source.record.steps:
            model = ema = weights_file(reference)
            if source.imported_ema.is_file():
                ema = source.imported_ema
        else:
            step = source.resolve(choice or "last")
            if choice is None and step < source.record.steps:
                raise InputError(
                    f"{source.path} has finished {step} of {source.record.steps} steps. Let it finish, or write "
                    f"--init {source.path}:last."
                )
            model, ema = source.checkpoint(step) / "model.safetensors", source.averaged(step)
        return InitialWeights(model, ema, identity.parent_of(model, choice))
