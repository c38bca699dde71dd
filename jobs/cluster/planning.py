"""From a command or a pipeline to a checked, frozen plan."""

import shutil
import subprocess
import time
import uuid
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from datastore import InputError
from datastore.common import atomic_io
from hpc.methods import METHODS, method
from jobs import recipes
from jobs.cluster import pipeline
from jobs.cluster.commands import KINDS, Command, Upstream
from jobs.cluster.folder import JobFolder
from jobs.cluster.pipeline import Pipeline, Stage
from jobs.cluster.profile import Profile, Resources, load_profile


@dataclass
class Submission:
    """The options of `submit`."""

    cluster: str | None
    resources: dict[str, Any] = field(default_factory=dict)
    array: int | None = None
    sweep: list[str] = field(default_factory=list)


@dataclass
class Draft:
    """A plan that has passed its checks and is not yet on disk."""

    folder: JobFolder
    plan: dict[str, Any]
    files: dict[Path, str] = field(default_factory=dict)

    def write(self) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        try:
            self.folder.logs.mkdir()
        except FileExistsError:
            raise InputError(f"another submission has just taken {self.folder.path}") from None
        for path, text in self.files.items():
            atomic_io.write_text(path, text)
        atomic_io.write_json(self.folder.plan_file, self.plan)


def new_folder(work: list[str]) -> Path:
    return Path(
        "eddyline-jobs", f"{time.strftime('%Y%m%d-%H%M%S')}-{quote(Path(work[0]).stem, '')}-{uuid.uuid4().hex[:4]}"
    )


def _code_version() -> dict[str, Any]:
    root, commit = recipes.CONFIGS.parent, None
    if (root / ".git").exists() and shutil.which("git"):
        describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return {"version": version("eddyline"), "commit": commit, "path": str(root)}


def plan(folder: JobFolder, work: list[str], submission: Submission, as_pipeline: bool = False) -> Draft:
    if folder.path.exists() and (not folder.path.is_dir() or any(folder.path.iterdir())):
        advice = f"`eddyline retry {folder.path}` continues it" if folder.plan_file.exists() else "choose a new folder"
        raise InputError(f"{folder.path} is not empty; {advice}.")
    profile = load_profile(submission.cluster)
    sweep, variables = pipeline.parse_sweeps(submission.sweep), {}
    single = not as_pipeline and work[0] in ("eddyline", *(name.split()[0] for name in KINDS))
    if single:
        first = work[1:] if work[0] == "eddyline" else work
        name = "".join(first[1:2] if first[:1] == ["data"] else first[:1])
        stages = {name: Stage(command=work, array=submission.array, sweep=sweep)}
    else:
        if submission.array or sweep:
            raise InputError("--array and --sweep are for one command; a pipeline sets them in its stages")
        path = recipes.find(work[0], ["pipelines"])
        definition = Pipeline.parse(recipes.read_yaml(path), str(path))
        stages, variables = definition.stages, definition.variables(work[1:]) | {"dir": str(folder.path)}
    about = {"eddyline_format": 1, "request": work, "cwd": str(Path.cwd()), "code": _code_version()}
    draft = Draft(folder, about | {"id": uuid.uuid4().hex[:8], "profile": profile.model_dump(), "stages": []})
    made: dict[str, dict[Path, Any]] = {}
    for name, stage in stages.items():
        after = list(made)[-1:] if stage.after is None else stage.after
        if unknown := [other for other in after if other not in made]:
            raise InputError(f"stage {name} comes after {unknown[0]}, which is not a stage above it")
        upstream = Upstream({path: recipe for other in after for path, recipe in made[other].items()})
        try:
            planned, outputs = _plan_stage(
                draft, name, stage, variables, profile, submission.resources, upstream, single
            )
        except InputError as error:
            raise InputError(str(error) if single else f"stage {name}: {error}") from None
        draft.plan["stages"].append({"name": name, "after": after, **planned})
        made[name] = upstream.made | outputs
    return draft


def _resources(
    command: Command, profile: Profile, asked: dict[str, Any], own: dict[str, Any], single: bool
) -> Resources:
    """The profile's, then those on the command line, as far as the command can use them; then the stage's own."""
    values = profile.model_dump(include=set(Resources.model_fields)) | ({} if single else asked)
    if not command.kind.gpu:
        values |= {"gpus_per_node": 0, "partition": profile.cpu_partition or values["partition"]}
    # In a pipeline, the ranks asked for are for training; other stages say so themselves if they want several.
    if not command.kind.ranks or (not single and command.name != "train"):
        values |= {"nodes": 1, "tasks_per_node": None, "gpus_per_node": min(1, values["gpus_per_node"])}
    resources = Resources.parse(values | own | (asked if single else {}), "resources")
    resources.tasks_per_node = resources.tasks_per_node or resources.gpus_per_node or 1
    if resources.nodes * resources.tasks_per_node > 1 and (
        not command.kind.ranks or command.params.get("nproc", 1) > 1
    ):
        raise InputError(
            f"`{command.name}`{' with --nproc' * command.kind.ranks} runs as one task; ask for one node and one task"
        )
    if command.kind.gpu and 0 < resources.gpus_per_node < resources.tasks_per_node:
        raise InputError(f"{resources.tasks_per_node} tasks per node cannot share {resources.gpus_per_node} GPU(s)")
    return resources


def _is_setting(command: Command, key: str) -> bool:
    """Whether a sweep's key is a field that the command takes as an override."""
    if command.name == "data simulate":
        from datastore.physics.simulation import flow_class

        return key in flow_class(command.params["flow"]).model_fields
    fields = {key for name in METHODS for key in method(name).recipe.dotted_keys()}
    if command.name == "train":
        return key in fields
    return (
        "overrides" in command.params
        and key != "seed"
        and (f"evaluate.{key.removeprefix('evaluate.')}" in fields or key.startswith("engine."))
    )


def _at_point(words: list[str], point: dict[str, str], variables: dict[str, Any]) -> Command:
    """The command for one point of a sweep, with outputs of its own."""
    command = Command.parse(pipeline.substitute(words, variables | point))
    named = pipeline.placeholders(words)
    settings = [key for key in point if _is_setting(command, key)]
    if idle := [key for key in point if key not in settings and key not in named]:
        raise InputError(
            f"the sweep's {idle[0]} is not a setting of `{command.name}`, and {{{idle[0]}}} is not in the command"
        )
    if settings:
        command = command.with_params(
            overrides=[*(command.params["overrides"] or []), *(f"{k}={point[k]}" for k in settings)]
        )
    for key in command.kind.makes:
        if unnamed := [f"{k}={quote(value, '')}" for k, value in point.items() if k not in named]:
            path = Path(command.params[key])
            own = (
                path.with_stem(f"{path.stem},{','.join(unnamed)}")
                if path.suffix == ".png"
                else path / ",".join(unnamed)
            )
            command = command.with_params(**{key: own})
    return command


def _plan_stage(
    draft: Draft,
    name: str,
    stage: Stage,
    variables: dict[str, Any],
    profile: Profile,
    asked: dict[str, Any],
    upstream: Upstream,
    single: bool,
) -> tuple[dict[str, Any], dict[Path, Any]]:
    """The stage's entry in the plan, and the paths that it makes."""
    words, points = stage.words(), pipeline.points(stage.sweep, variables)
    if not words:
        raise InputError("the command is empty")
    if not single and (unknown := pipeline.placeholders(words) - set(variables) - set(stage.sweep)):
        raise InputError(f"{{{min(unknown)}}} is neither a variable nor a key of the sweep")
    commands = [_at_point(words, point, variables) for point in points]
    own = {
        key: pipeline.substitute([v], variables)[0] if isinstance(v, str) else v for key, v in stage.resources.items()
    }
    resources = _resources(commands[0], profile, asked, own, single)
    ranks = resources.nodes * (resources.tasks_per_node or 1)
    array = pipeline.substitute([str(stage.array or 1)], variables)[0]
    if not array.isdigit() or not 0 < int(array) * len(points) <= pipeline.MAX_TASKS:
        raise InputError(f"array {array}: a stage has from 1 to {pipeline.MAX_TASKS:,} tasks")
    if int(array) > 1 and "part" not in commands[0].params:
        raise InputError(
            f"`{commands[0].name}` does not come in parts, so it cannot be an array. --sweep runs several."
        )
    tasks, outputs = [], dict[Path, Any]()
    for index, (point, command) in enumerate(zip(points, commands, strict=True)):
        reads = [path for path in command.paths(command.kind.reads) if path != draft.folder.path.resolve()]
        for path in reads:
            if not (upstream.makes(path) or path.exists()):
                raise InputError(f"{path} does not exist, and no earlier stage makes it")
        recipe = command.kind.check(command, ranks, not any(map(upstream.makes, reads)), upstream)
        for path in command.paths(command.kind.makes):
            if path in outputs:
                raise InputError(f"two tasks would write {path}. Put each key of the sweep in that path, as {{key}}.")
            outputs[path] = recipe
        if recipe:
            frozen = draft.folder.path / "recipes" / f"{name}-{index}.yaml"
            draft.files[frozen] = recipes.to_yaml(recipe)
            command = command.with_params(recipe=frozen, overrides=None)
        run = str(command.paths(["out"])[0]) if recipe else None
        parts = [command.with_params(part=f"{i}/{array}") for i in range(int(array))] if int(array) > 1 else [command]
        tasks += [{"arguments": part.words(), "labels": point, "run": run} for part in parts]
    about = {"command": commands[0].name, "ranks": ranks, "gpu": commands[0].kind.gpu}
    return about | {"resources": resources.model_dump(), "tasks": tasks}, outputs
