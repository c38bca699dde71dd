"""Finds YAML files by path or shipped name, and resolves recipes with their overrides."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datastore import InputError
from hpc.engine.config import Recipe
from hpc.methods import METHODS, parse_recipe

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
_MAX_BYTES = 1 << 20


def shipped(*folders: str) -> list[str]:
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
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large to be a settings file")
    try:
        document = OmegaConf.load(path)
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeDecodeError, OSError) as error:
        raise InputError(f"{path} is not valid UTF-8 YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, DictConfig):
        raise InputError(f"{path} must hold keys and values")
    # YAML reads a bare 1:30:00 as 5400, which would pass for minutes.
    if clock := re.search(r"^[^#\n]*\btime: +([1-9]\d*(?::\d+)+)", path.read_text("utf-8"), re.MULTILINE):
        raise InputError(f'{path}: write time: "{clock[1]}" in quotes, or YAML turns it into a number')
    return _plain(document)


def _plain(document: Any) -> Any:
    return OmegaConf.to_container(document, resolve=False)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        if "=" not in override[1:]:
            raise InputError(f"{override!r} is not an override. Write key=value, as in train.steps=100.")
        try:
            values = merge(values, _plain(OmegaConf.from_dotlist([override])))
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"cannot read the override {override!r}: {str(error).splitlines()[0]}") from error
    return values


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if "epochs" in changes and "steps" not in changes:  # a run has one length
        merged.pop("steps", None)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def _values(path: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in chain:
        raise InputError(f"{path} extends itself")
    values = read_yaml(path)
    parent = values.pop("extends", None)
    return merge(_values(find(str(parent), beside=path.parent), (*chain, path.resolve())), values) if parent else values


def resolve(name: str, overrides: Sequence[str] = ()) -> Recipe:
    return parse_recipe(merge(_values(find(name)), parse_overrides(overrides)), name)


def to_yaml(recipe: Recipe) -> str:
    return OmegaConf.to_yaml(recipe.model_dump())
