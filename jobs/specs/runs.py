"""The jobs that make runs, and that hand them on."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from datastore import InputError, Store
from datastore.common import ownership
from datastore.common.errors import Stopped
from hpc.engine.config import Recipe
from hpc.engine.request import Request, check_extras
from hpc.engine.run import Run, parse_reference
from hpc.engine.stop import Stop
from hpc.engine.summary import TrainingSummary
from hpc.methods import method
from jobs import output, recipes
from jobs.launch import environment
from jobs.specs.base import Job, Overrides, ParallelJob, Place, Result, RunReference, Upstream, plain


class Training(Result, TrainingSummary):
    """A run's size and plan, and once it has trained, its result."""

    def text(self) -> str:
        plan = {"resumes_from", "batch", "ranks", "accumulation", "micro_batch", "recompute", "memory", "budget"}
        hidden = plan if self.weights else {"seconds", "best_step", "weights"}
        return output.fields(self.model_dump(exclude={"notes", *hidden}))


class TrainJob(ParallelJob[Training]):
    """Trains a recipe on a store into the run folder `out`. If that holds this run, training continues.

    TrainJob(recipe="refiner/default", store="flow.zarr", out="runs/a", overrides={"train.steps": 200})
    """

    command, positional, output_field = "train", ("recipe", "overrides"), "out"

    #: A shipped name, a YAML file, or what such a file would hold: a dictionary or a Recipe.
    recipe: Annotated[str | dict[str, Any], BeforeValidator(plain)]
    store: Place
    out: Place
    overrides: Overrides = Field(default={})
    #: Start from this run's weights and EMA.
    init: RunReference | None = None
    dry_run: bool = False
    profile: bool = False
    allow_mismatch: bool = False
    overwrite: bool = False

    def resolved_recipe(self) -> Recipe:
        """The recipe with all that it extends, and with the overrides."""
        return recipes.resolve(self.recipe, self.overrides)

    def inputs(self) -> list[Path]:
        return [self.store, parse_reference(self.init)[0].path] if self.init else [self.store]

    def model_post_init(self, _: Any) -> None:
        if self.init and self.inputs()[-1].resolve() == self.out.resolve():
            raise InputError(f"--init and --out are both {self.out}. Leave out --init to continue it.")

    def owned(self) -> ownership.Ours:
        return ownership.matching(r"\w+\.safetensors", r"checkpoints/.*")

    def takes_setting(self, key: str) -> bool:
        known = method(recipes.values(self.recipe, self.overrides).get("method")).recipe.dotted_keys()
        return any(key == name or key.startswith(f"{name}.") for name in known)

    def _request(self) -> Request:
        return Request(
            self.resolved_recipe(),
            Store(self.store),
            Run(self.out),
            init=self.init,
            overwrite=self.overwrite,
            allow_mismatch=self.allow_mismatch,
            profile=self.profile,
            dry_run=self.dry_run,
        )

    def _check(self, ranks: int, upstream: Upstream) -> None:
        recipe = self.resolved_recipe()
        recipe.check_ranks(max(ranks, self.nproc))
        check_extras(recipe)
        if recipe.train.needs_init and not self.init and not Run(self.out).exists():
            raise InputError("this recipe is a second stage, and needs --init RUN")
        if not upstream.makes(self.store):
            request = self._request()
            if not request.continues() and not upstream.makes(*self.inputs()):
                request.initial_weights()

    def _check_before_spawning(self) -> None:
        self._request().recipe.check_ranks(self.nproc)

    def _work(self, stop: Stop) -> Training:
        request = self._request()
        request.recipe.check_ranks(environment.launcher().size)
        from hpc.engine.start import train

        return Training(**dict(train(request, method(request.recipe.method), environment.rendezvous(), stop)))

    def _combine(self, results: list[dict[str, Any]]) -> Training:
        return Training.model_validate(results[0])

    def _advice(self, stopped: Stopped) -> str:
        # Before the first step the old run may still be there, and there is nothing new to lose.
        if self.overwrite and stopped.progress:
            return f"--overwrite would discard that. Continue with: {self.changed(overwrite=False)}"
        return super()._advice(stopped)


class Imported(Result):
    """The new run, and what was assumed in making it."""

    run: str
    method: str
    tensors: int
    notes: list[str]


class ImportJob(Job[Imported]):
    """Makes a run from a checkpoint of the papers' own code."""

    command, positional, output_field = "import", ("checkpoint",), "out"

    checkpoint: Place
    out: Place
    stats: Place | None = None
    store: Place | None = None

    def inputs(self) -> list[Path]:
        return [path for path in (self.checkpoint, self.stats, self.store) if path]

    def _work(self, stop: Stop) -> Imported:
        from hpc.inference.importing import import_checkpoint

        summary = import_checkpoint(self.checkpoint, self.out, Store(self.store) if self.store else None, self.stats)
        return Imported.model_validate(summary, from_attributes=True)


class Submitted(Result):
    """What the method says of the folder that it wrote. Each method has its own fields."""

    model_config = ConfigDict(extra="allow")


class ExportJob(Job[Submitted]):
    """Writes a forecaster and its adapter as a folder that needs nothing of Eddyline."""

    command, positional, output_field = "export", ("weights", "overrides"), "submission"

    weights: RunReference
    submission: Place
    overrides: Overrides = Field(default={})

    def inputs(self) -> list[Path]:
        return [parse_reference(self.weights)[0].path]

    def takes_setting(self, key: str) -> bool:
        from jobs.specs.inference import EvaluateJob

        return EvaluateJob(weights=self.weights).takes_setting(key)

    def _work(self, stop: Stop) -> Submitted:
        from hpc.inference.trained import Trained

        trained = Trained(self.weights, self.overrides)
        return Submitted(**trained.method.export(trained.recipe, trained.model("cpu", "fp32"), self.submission))
