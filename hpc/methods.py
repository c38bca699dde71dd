"""The registry. A new method is a package and a line here."""

from pkgutil import resolve_name
from typing import Any

from datastore import InputError
from hpc.engine.config import Recipe
from hpc.engine.method import Method

METHODS = {
    "refiner": "hpc.refiner:METHOD",
    "vtvfm": "hpc.vtvfm:METHOD",
    "streaming": "hpc.streaming:METHOD",
}


def method(name: Any) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"method={name!r}: choose from {', '.join(METHODS)}")
    return resolve_name(METHODS[name])


def offering(part: str) -> list[Method]:
    return [entry for entry in map(method, METHODS) if part in entry.parts]


def parse_recipe(values: dict[str, Any], origin: str) -> Recipe:
    return method(values.get("method")).recipe.parse(values, origin)
