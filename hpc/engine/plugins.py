"""Finds what a recipe names as `module:attribute`: a user's network, loss or method.

A module is looked for on the import path, and then in the current folder. A weights file holds such names and never
code, so what a name leads to is checked before it is called, and it is never taken from the run's own folder.
"""

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import InputError

if TYPE_CHECKING:
    from torch import nn

_REFERENCE = re.compile(r"(\w+(?:\.\w+)*):(\w+)")
_run_folder: ContextVar[Path | None] = ContextVar("run_folder", default=None)


def is_reference(name: str) -> bool:
    """Whether a name has the form `module:attribute`, rather than being the short name of something built in."""
    return _REFERENCE.fullmatch(name) is not None


@contextmanager
def never_from(run_folder: Path | None) -> Iterator[None]:
    """Within this block, a module that lies in `run_folder` is refused."""
    token = _run_folder.set(run_folder.resolve() if run_folder else None)
    try:
        yield
    finally:
        _run_folder.reset(token)


def resolve(reference: str, setting: str) -> object:
    """The object that `module:attribute` names, not yet checked or called. Messages name the recipe's `setting`."""
    match = _REFERENCE.fullmatch(reference)
    if not match:
        raise InputError(f"{setting}={reference}: write module:name, such as my_nets:Net")
    module_name, attribute = match.groups()
    if module_name.endswith(".__main__"):
        raise InputError(f"{setting}={reference}: importing {module_name} would run a program")
    _make_importable(module_name.partition(".")[0], f"{setting}={reference}")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"{setting}={reference} needs the module {error.name}, which is not installed") from error
    if not hasattr(module, attribute):
        raise InputError(f"{setting}={reference}: the module {module_name} has no {attribute}")
    return getattr(module, attribute)


def _make_importable(package: str, what: str) -> None:
    if package == "__main__":  # the running script or notebook
        return
    importlib.invalidate_caches()
    here = str(Path.cwd())
    installed = find_spec(package)
    spec = installed or PathFinder.find_spec(package, [here])
    if spec is None:
        raise InputError(f"{what}: there is no module {package} on the import path or in {here}")
    run_folder = _run_folder.get()
    if run_folder and any(place.is_relative_to(run_folder) for place in _places(spec)):
        raise InputError(
            f"{what}: the module {package} lies in the run folder {run_folder}, and code is never taken from there. "
            "If you trust it, copy it to another folder and give the command there."
        )
    if installed is None:
        sys.path.append(here)  # it stays, since the module may import its neighbours later


def _places(spec: ModuleSpec) -> list[Path]:
    files = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(place).resolve() for place in (*files, *(spec.submodule_search_locations or ()))]


def network_class(reference: str, setting: str = "model.network") -> "type[nn.Module]":
    """The subclass of `torch.nn.Module` that `module:Class` names. Anything else is refused without being called."""
    from torch import nn

    found = resolve(reference, setting)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"{setting}={reference} is not a subclass of torch.nn.Module")
    return found


def function(reference: str, setting: str = "train.loss") -> Callable[..., Any]:
    """The function that `module:name` names. Use it in training only, and never for a name read from weights."""
    found = resolve(reference, setting)
    if not callable(found):
        raise InputError(f"{setting}={reference} is not a function")
    return found
