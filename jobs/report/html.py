"""Sections of text, tables and pictures as one self-contained page. All text is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs.output import cell, columns


@dataclass
class Section:
    """A heading, and what stands under it."""

    title: str
    warnings: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    table: list[dict[str, Any]] = field(default_factory=list)
    #: A second table, and a recipe's YAML, both folded away.
    more: list[dict[str, Any]] = field(default_factory=list)
    recipe: str = ""
    #: Each picture's caption and data URL.
    figures: list[tuple[str, str]] = field(default_factory=list)


def render(title: str, sections: Sequence[Section]) -> str:
    """The whole page."""
    from jinja2 import Environment, FileSystemLoader

    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(title=title, sections=sections, cell=cell, columns=columns)
