"""Finds YAML files by path or shipped name, and resolves recipes with their overrides.

OmegaConf and the methods are imported where they are used, so that commands which read no recipe start sooner.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import InputError

if TYPE_CHECKING:
    from hpc.engine.config import Recipe

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
_MAX_BYTES = 1 << 20

#: Nested settings, as YAML gives them.
Values = Mapping[str, Any]


def shipped(*folders: str) -> list[str]:
    """The names of the files in these folders of configs/, or by default in the methods'."""
    from hpc.methods import METHODS

    files = (file for folder in folders or METHODS for file in sorted((CONFIGS / folder).glob("*.yaml")))
    return [f"{file.parent.name}/{file.stem}" for file in files]


def find(name: str, folders: Sequence[str] = (), beside: Path = Path()) -> Path:
    """The user's file of that name, or else the shipped one in `folders` (by default, the methods')."""
    if (beside / name).is_file():
        return beside / name
    known = shipped(*folders)
    for candidate in (name, *(f"{folder}/{name}" for folder in folders)):
        if candidate in known:
            return CONFIGS / f"{candidate}.yaml"
    close = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]}?" if close else f"Shipped: {', '.join(known)}"
    raise InputError(f"{name} is neither a file nor a shipped name. {hint}")


def read_yaml(path: Path) -> dict[str, Any]:
    """Values are taken literally: `${...}` is text."""
    import yaml
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large to be a settings file")
    try:
        document = OmegaConf.load(path)
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeDecodeError, OSError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 YAML: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(document, DictConfig):
        raise InputError(f"{path} must hold keys and values")
    # YAML reads a bare 1:30:00 as 5400, which would pass for minutes.
    if clock := re.search(r"^[^#\n]*\btime: +([1-9]\d*(?::\d+)+)", path.read_text("utf-8"), re.MULTILINE):
        raise InputError(f'{path}: write time: "{clock[1]}" in quotes, or YAML turns it into a number')
    return _plain(document)


def _plain(document: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(document, resolve=False)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Words such as train.steps=100 as nested settings. The values are YAML."""
    parsed: dict[str, Any] = {}
    for override in overrides:
        parsed = merge(parsed, _parse_override(override))
    return parsed


def _parse_override(override: str) -> dict[str, Any]:
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if "=" not in override[1:]:
        raise InputError(f"{override!r} is not an override. Write key=value, as in train.steps=100.")
    try:
        return _plain(OmegaConf.from_dotlist([override]))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise InputError(f"cannot read the override {override!r}: {str(error).splitlines()[0]}") from error


def merge(base: Values, changes: Values) -> dict[str, Any]:
    """`base` with `changes`, section by section."""
    merged = dict(base)
    if "epochs" in changes and "steps" not in changes:  # a run has one length
        merged.pop("steps", None)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def values(recipe: str | Values, overrides: Values) -> dict[str, Any]:
    """A recipe's settings with all that it extends and with the overrides, not yet checked."""
    if isinstance(recipe, str):
        return merge(_from_file(find(recipe)), overrides)
    return merge(_extended(recipe, Path()), overrides)


def _from_file(path: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in chain:
        raise InputError(f"{path} extends itself")
    return _extended(read_yaml(path), path.parent, (*chain, path.resolve()))


def _extended(settings: Values, folder: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    own = dict(settings)
    parent = own.pop("extends", None)
    return merge(_from_file(find(str(parent), beside=folder), chain), own) if parent else own


def resolve(recipe: str | Values, overrides: Sequence[str] | Values = ()) -> "Recipe":
    """The checked recipe of a shipped name, a file, or what a file would hold. Overrides are words, or nested."""
    from hpc.methods import parse_recipe

    changes = overrides if isinstance(overrides, Mapping) else parse_overrides(overrides)
    return parse_recipe(values(recipe, changes), recipe if isinstance(recipe, str) else "the recipe")


def to_yaml(settings: Values) -> str:
    """The text of a recipe's file."""
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml(dict(settings))
