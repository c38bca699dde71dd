"""From jobs to a checked, frozen plan in a job folder."""

import shutil
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from datastore import InputError
from datastore.common import atomic_io
from datastore.common.version import VERSION
from hpc.engine.config import Recipe
from jobs import recipes
from jobs.cluster import states
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Code, Plan, Stage, Task, task_names
from jobs.cluster.profile import Profile, Resources, load_profile
from jobs.launch.child import ROOT, import_path
from jobs.specs.base import Job, ParallelJob, Upstream
from jobs.specs.inference import DivisibleJob
from jobs.specs.runs import TrainJob

MAX_TASKS = 100_000


class Point(NamedTuple):
    """One job of a stage, and the sweep's values that gave it."""

    job: Job[Any]
    labels: dict[str, str]


@dataclass
class StageRequest:
    """A stage as the user asks for it."""

    name: str
    points: list[Point]
    #: The stages that it waits for. None means the one before it.
    after: list[str] | None = None
    #: Fields of `Resources` that outrank all others.
    resources: dict[str, Any] = field(default_factory=dict)
    #: Into how many parts each job is divided.
    array: int = 1


@dataclass
class Draft:
    """A plan that has passed its checks and is not yet on disk."""

    folder: JobFolder
    plan: Plan
    #: The resolved recipes, by the files that will hold them.
    recipes: dict[Path, Recipe] = field(default_factory=dict)
    #: What the scheduler would run.
    scripts: list[str] = field(default_factory=list)

    def write(self) -> None:
        """Makes the job folder."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        try:
            self.folder.logs.mkdir()
        except FileExistsError:
            raise InputError(f"another submission has just taken {self.folder.path}") from None
        for path, recipe in self.recipes.items():
            atomic_io.write_text(path, recipes.to_yaml(recipe.model_dump(mode="json")))
        atomic_io.write_text(self.folder.plan_file, self.plan.model_dump_json())


def new_folder(path: Path | None, name: str) -> JobFolder:
    """The folder for a submission: `path`, which must be absent or empty, or else a new name in eddyline-jobs/."""
    unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{quote(name, '')}-{uuid.uuid4().hex[:4]}"
    folder = JobFolder(path or Path("eddyline-jobs", unique))
    if folder.path.exists() and (not folder.path.is_dir() or any(folder.path.iterdir())):
        advice = f"`eddyline retry {folder.path}` continues it" if folder.is_job() else "choose a new folder"
        raise InputError(f"{folder.path} is not empty; {advice}.")
    return folder


@contextmanager
def in_stage(name: str | None) -> Iterator[None]:
    """Begins any refusal with the stage's name, if there is one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {name}: {error}" if name else str(error)) from None


def draft(
    folder: JobFolder,
    work: StageRequest | Sequence[StageRequest],
    cluster: str | None,
    resources: Mapping[str, Any],
    request: Sequence[str],
) -> Draft:
    """Checks one command, or a pipeline of stages, and has the scheduler check it too. It writes nothing.

    One command gets all of `resources`. A pipeline's stages get those that they can use. `request` is what was
    submitted, in the user's words.
    """
    profile = load_profile(cluster)
    plan = Plan(
        id=uuid.uuid4().hex[:8],
        request=list(request),
        cwd=Path.cwd(),
        import_path=import_path(),
        code=_code(),
        profile=profile,
        stages=[],
    )
    drafted = Draft(folder, plan)
    if isinstance(work, StageRequest):
        _add_stage(drafted, work, [], _resources(work.points[0].job, profile, resources), Upstream())
    else:
        _add_pipeline(drafted, work, profile.changed(_checked(resources)))
    drafted.scripts = states.scheduler(plan).prepare(folder, plan)
    return drafted


def _code() -> Code:
    commit = None
    if (ROOT / ".git").exists() and shutil.which("git"):
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return Code(version=VERSION, commit=commit, path=str(ROOT))


def _add_pipeline(drafted: Draft, stages: Sequence[StageRequest], profile: Profile) -> None:
    made: dict[str, Upstream] = {}
    for stage in stages:
        after = list(made)[-1:] if stage.after is None else stage.after
        if unknown := [other for other in after if other not in made]:
            raise InputError(f"stage {stage.name} comes after {unknown[0]}, which is not a stage above it")
        upstream = Upstream({path: recipe for other in after for path, recipe in made[other].made.items()})
        job = stage.points[0].job
        with in_stage(stage.name):
            # The ranks asked for are for training; other stages say so themselves if they want several.
            offered = profile if isinstance(job, TrainJob) else _one_task(profile)
            made[stage.name] = _add_stage(drafted, stage, after, _resources(job, offered, stage.resources), upstream)


def _checked(resources: Mapping[str, Any]) -> dict[str, Any]:
    return Resources.parse(resources, "resources").model_dump(exclude_unset=True)


def _one_task(profile: Profile) -> Profile:
    one_gpu = f"{profile.gpu_type}:1" if profile.gpu_type else min(1, profile.gpus)
    return profile.changed({"nodes": 1, "tasks_per_node": None, "gpus_per_node": one_gpu})


def _resources(job: Job[Any], profile: Profile, asked: Mapping[str, Any]) -> Profile:
    """The profile's resources as far as the job can use them, and then those asked for."""
    asked = _checked(asked)
    if not job.uses_ranks:
        profile = _one_task(profile)
    if not job.uses_gpu or (profile.gpus and asked.get("gpus_per_node") == 0):
        profile = profile.without_gpus()
    resources = profile.changed(asked)
    if resources.ranks > 1 and not job.uses_ranks:
        raise InputError(f"`{job.command}` runs as one task; ask for one node and one task")
    if resources.ranks > 1 and isinstance(job, ParallelJob) and job.nproc > 1:
        raise InputError(f"`{job.command}` with --nproc runs as one task; ask for one node and one task")
    if job.uses_gpu and 0 < resources.gpus < resources.tasks:
        raise InputError(f"{resources.tasks} tasks per node cannot share {resources.gpus} GPU(s)")
    return resources


def _add_stage(
    drafted: Draft, stage: StageRequest, after: list[str], resources: Profile, upstream: Upstream
) -> Upstream:
    """Checks a stage's jobs and adds their tasks to the plan. Gives all that will exist once they are done."""
    count, folder = stage.array * len(stage.points), drafted.folder.path.resolve()
    if not 0 < count <= MAX_TASKS:
        raise InputError(f"array {stage.array}: a stage has from 1 to {MAX_TASKS:,} tasks")
    names, tasks, made = iter(task_names(stage.name, count)), [], dict[Path, Recipe | None]()
    for index, (job, labels) in enumerate(stage.points):
        reads_folder = folder in map(Path.resolve, job.inputs())  # which exists only once the plan is written
        job.check(resources.ranks, Upstream(upstream.made | {folder: None}) if reads_folder else upstream)
        recipe, run = None, None
        if isinstance(job, TrainJob):
            if job.overwrite:
                raise InputError(
                    "--overwrite would discard the run at every requeue. Remove the old run, or choose a new --out."
                )
            job.saved()  # refuses a class that only this process has, which the frozen recipe would hide
            recipe, run = job.resolved_recipe(), str(job.out.resolve())
            frozen = drafted.folder.path / "recipes" / f"{stage.name}-{index}.yaml"
            drafted.recipes[frozen] = recipe
            job = job.changed(recipe=frozen, overrides={})
        for path in map(Path.resolve, job.outputs() + job.updates()):
            if path in made:
                raise InputError(f"two tasks would write {path}. Put each key of the sweep in that path, as {{key}}.")
            if folder.is_relative_to(path) and path not in map(Path.resolve, job.updates()):
                raise InputError(f"the output {path} would hold the job folder. Choose another --dir.")
            made[path] = recipe
        for part in _parts(job, stage.array):
            name = next(names)
            tasks.append(
                Task(name=name, stage=stage.name, job=part.saved(), arguments=part.words(), labels=labels, run=run)
            )
    first = stage.points[0].job
    drafted.plan.stages.append(
        Stage(name=stage.name, after=after, command=first.command, gpu=first.uses_gpu, resources=resources, tasks=tasks)
    )
    return Upstream(upstream.made | made)


def _parts(job: Job[Any], count: int) -> list[Job[Any]]:
    if count == 1:
        return [job]
    if not isinstance(job, DivisibleJob):
        raise InputError(f"`{job.command}` does not come in parts, so it cannot be an array. --sweep runs several.")
    return [job.changed(part=f"{index}/{count}") for index in range(count)]
