"""A method's entry in the registry."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NamedTuple

from datastore import InputError
from hpc.engine.config import Recipe


class Imported(NamedTuple):
    """Someone else's checkpoint in our terms."""

    #: The method's own sections of a recipe.
    sections: dict[str, Any]
    #: What is known of the training data if no store is given, and what holds in either case.
    data: dict[str, Any]
    facts: dict[str, Any]
    weights: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class Method:
    name: str
    recipe: type[Recipe]
    #: Each part as "module:name", imported when first used. docs/architecture.md lists the parts.
    parts: dict[str, str]

    def __getitem__(self, part: str) -> Any:
        if part not in self.parts:
            raise InputError(f"the {self.name} method has no {part}")
        return resolve_name(self.parts[part])
