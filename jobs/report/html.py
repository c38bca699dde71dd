"""Sections of text, tables and pictures as one self-contained page. All text is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from jobs.output import cell, columns


def render(title: str, sections: list[dict[str, Any]]) -> str:
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(title=title, sections=sections, cell=cell, columns=columns)
