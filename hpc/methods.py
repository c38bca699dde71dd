"""The registry of methods: those built in, those that packages announce, and any that a recipe names in full."""

from typing import Any

from datastore import InputError
from hpc.engine import plugins
from hpc.engine.config import Recipe
from hpc.engine.metadata import Json
from hpc.engine.method import Method

#: The built-in methods.
METHODS = {
    "refiner": "hpc.refiner:METHOD",
    "vtvfm": "hpc.vtvfm:METHOD",
    "streaming": "hpc.streaming:METHOD",
}
#: A package adds a method by an entry point in this group.
ENTRY_POINT_GROUP = "eddyline.methods"


def _announced() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def method(name: object) -> Method[Any]:
    """The method with a short name, or at `module:NAME`. Anything but a `Method` is refused without being called."""
    text = str(name)
    reference = text if plugins.is_reference(text) else METHODS.get(text) or _announced().get(text)
    if reference is None:
        raise InputError(f"method={name!r}: choose from {', '.join(METHODS | _announced())}, or write module:METHOD")
    found = plugins.resolve(reference, "method")
    if not isinstance(found, Method):
        raise InputError(f"method={reference} is not an instance of eddyline.Method")
    return found


def all_methods() -> dict[str, Method[Any]]:
    """Every method that has a short name."""
    return {name: method(name) for name in METHODS | _announced()}


def parse_recipe(values: Json, origin: str) -> Recipe:
    """The recipe that `values` describe, checked by the method that they name. Messages begin with `origin`."""
    return method(values.get("method")).recipe.parse(dict(values), origin)
