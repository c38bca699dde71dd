"""Prints a command's result: JSON for scripts, or lines and tables for people."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpc.engine.evaluator import Row


def emit(result: dict[str, Any], as_json: bool, text: str) -> None:
    """Prints `result` as JSON, or else `text`, with the result's notes on standard error."""
    if as_json:
        print(json.dumps(result, indent=1))
        return
    for note in result.get("notes", []):
        print(printable(note), file=sys.stderr)
    print(text)


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cell(value: Any) -> str:
    """A value on one line, with floats to four digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        return "; ".join(f"{key} {cell(entry)}" for key, entry in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    return "-" if value is None else printable(str(value))


def fields(values: dict[str, Any]) -> str:
    """One line for each name and its value."""
    return "\n".join(
        f"{key.replace('_', ' '):<{max(map(len, values))}}  {cell(value)}" for key, value in values.items()
    )


def columns(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Every key of the rows, in the order in which they first occur."""
    return list(dict.fromkeys(key for row in rows for key in row))


def table(rows: Sequence[dict[str, Any]]) -> str:
    """The rows in aligned columns, under their keys."""
    names = columns(rows)
    lines = [list(map(cell, names)), *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def score_rows(rows: Sequence["Row"], detailed: bool = False) -> list[dict[str, Any]]:
    """An evaluation's rows, flat. Scores with a dot in their name, such as rmse.u, are the detailed ones."""
    return [
        row.labels | {name: value for name, value in row.values.items() if ("." in name) == detailed} for row in rows
    ]
