"""What submission knows about each command: how to parse it, what it can use, and how to check it beforehand."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import typer

from datastore import InputError, Store
from hpc.engine.request import check_extras
from hpc.engine.run import parse_reference
from jobs import recipes
from jobs.cli import app, data, inference, runs


@dataclass
class Command:
    """A parsed command line that can be changed and written out again."""

    name: str
    params: dict[str, Any]
    _definition: Any

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Command":
        words = list(words[1:] if words[0] == "eddyline" else words)
        definition, path = _root(), list[str]()
        while hasattr(definition, "commands"):
            if not words or words[0] not in definition.commands:
                raise InputError(f"`{' '.join(['eddyline', *path, *words[:1]])}` is not a command")
            definition = definition.commands[words[0]]
            path.append(words.pop(0))
        if " ".join(path) not in KINDS:
            raise InputError(f"`{' '.join(path)}` cannot be submitted; these can: {', '.join(KINDS)}")
        try:
            return cls(" ".join(path), dict(definition.make_context(path[-1], words).params), definition)
        except typer.TyperException as error:
            raise InputError(f"{' '.join(path)}: {error.format_message()}") from None

    @property
    def kind(self) -> "Kind":
        return KINDS[self.name]

    def with_params(self, **changes: Any) -> "Command":
        return Command(self.name, self.params | changes, self._definition)

    def words(self) -> list[str]:
        options, positional = list[str](), list[str]()
        for parameter in self._definition.params:
            value = self.params.get(parameter.name)
            values = [] if value is None or value is False else value if isinstance(value, list | tuple) else [value]
            if parameter.param_type_name == "argument":
                positional += map(str, values)
            elif value != parameter.default:
                options += [parameter.opts[0] if entry is True else f"{parameter.opts[0]}={entry}" for entry in values]
        return [*self.name.split(), *options, *["--"] * any(word.startswith("-") for word in positional), *positional]

    def paths(self, keys: Sequence[str]) -> list[Path]:
        values = [self.params[key] for key in keys if self.params[key]]
        flat = [entry for value in values for entry in (value if isinstance(value, list | tuple) else [value])]
        return [parse_reference(entry)[0].path.resolve() for entry in flat]


@cache
def _root() -> Any:
    return typer.main.get_command(app)


@dataclass
class Upstream:
    """What earlier stages will have made by the time a command runs."""

    #: Each path, with its recipe if it is a run.
    made: dict[Path, Any] = field(default_factory=dict)

    def makes(self, path: Path) -> bool:
        return any(candidate in self.made for candidate in (path, *path.parents))


#: Given the command, its ranks, whether all that it reads exists already, and what is still to come.
Check = Callable[[Command, int, bool, Upstream], Any]


def _check_train(command: Command, ranks: int, ready: bool, upstream: Upstream) -> Any:
    params = command.params
    recipe = recipes.resolve(params["recipe"], params["overrides"] or [])
    recipe.check_ranks(max(ranks, params["nproc"]))
    check_extras(recipe)
    if params["overwrite"]:
        raise InputError(
            "--overwrite would discard the run at every requeue. Remove the old run, or choose a new --out."
        )
    if recipe.train.needs_init and not params["init"]:
        raise InputError(f"{params['recipe']} is a second stage, and needs --init RUN")
    if not upstream.makes(command.paths(["store"])[0]):
        request = runs.request_from(params)
        if not request.continues() and ready:
            request.initial_weights()
    return recipe


def _check_inference(make: Callable[[dict[str, Any]], Any], scores: bool = False) -> Check:
    """`make` builds the command's work from its arguments, which checks them."""

    def check(command: Command, ranks: int, ready: bool, upstream: Upstream) -> None:
        from hpc.inference.trained import with_inference_settings

        if ready:
            make(command.params)
        elif recipe := upstream.made.get(command.paths(["run"])[0]):
            overrides = recipes.parse_overrides(command.params["overrides"] or [])
            recipe = with_inference_settings(recipe.model_dump(), overrides)
            if scores:
                recipe.check_files()

    return check


def _check_convert(command: Command, ranks: int, ready: bool, upstream: Upstream) -> None:
    from datastore.convert.writer import check_target
    from hpc.engine.request import require

    if ranks > 1:
        require("mpi4py", "mpi", "converting on several tasks")
    origin = data.files_from(command.params)
    if ready:
        check_target(origin, Path(command.params["store"]), command.params["overwrite"])
        if not origin.packed():  # unpacking is work for a compute node
            with tempfile.TemporaryDirectory() as scratch:
                origin.open(Path(scratch))


def _check_simulate(command: Command, ranks: int, ready: bool, upstream: Upstream) -> None:
    from datastore.convert.writer import check_target
    from datastore.physics.simulation import simulation

    origin = simulation(command.params["flow"], recipes.parse_overrides(command.params["overrides"] or []))
    check_target(origin, Path(command.params["store"]), command.params["overwrite"])


def _check_store(command: Command, ranks: int, ready: bool, upstream: Upstream) -> None:
    if ready:
        Store(command.params["store"])


@dataclass(frozen=True)
class Kind:
    #: The parameters that name what it reads and what it makes.
    reads: tuple[str, ...] = ()
    makes: tuple[str, ...] = ()
    check: Check = lambda *_: None
    ranks: bool = False
    gpu: bool = False


_SCORING = Kind(("run", "store"), (), _check_inference(inference.evaluation_from, scores=True), ranks=True, gpu=True)
KINDS = {
    "train": Kind(("store", "init"), ("out",), _check_train, ranks=True, gpu=True),
    "evaluate": _SCORING,
    "replay": _SCORING,
    "export": Kind(("run",), ("submission",)),
    "sample": Kind(("run",), ("out",), _check_inference(inference.sampling_from), ranks=True, gpu=True),
    "forecast": Kind(("run", "store"), ("out",), _check_inference(inference.forecast_from), gpu=True),
    "import": Kind(("checkpoint", "stats", "store"), ("out",)),
    "report": Kind(("folders",)),
    "collect": Kind(("folder",)),
    "data convert": Kind(("sources",), ("store",), _check_convert, ranks=True),
    "data simulate": Kind((), ("store",), _check_simulate, gpu=True),
    "data export": Kind(("store",), ("folder",), _check_store),
    "data split": Kind(("store", "file"), ("store",), _check_store),
    "data fetch": Kind((), ("folder",)),
    **{f"data {name}": Kind(("store",), (), _check_store) for name in ("info", "verify", "plot")},
}
