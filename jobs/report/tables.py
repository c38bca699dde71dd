"""A summary as a table for people, and as summary.csv, .json and .html."""

import csv
import io
from pathlib import Path
from typing import Any

from datastore.common import ownership
from jobs.output import cell, columns
from jobs.report.html import Section, render
from jobs.report.summary import Summary

_READABLE_ROWS = 400


def readable(summary: Summary) -> list[dict[str, Any]]:
    """The first rows, with `mean ± spread` cells. Nobody reads more; the CSV and JSON files have them all."""
    shown = summary.rows[:_READABLE_ROWS]
    labels, rows = columns([row.labels for row in shown]), []
    for row in shown:
        cells: dict[str, Any] = {name: value for name, value in row.values.items() if "." not in name}
        for name in cells:
            if (spread := row.spread.get(name)) is not None:
                cells[name] = f"{cell(cells[name])} ± {spread:.2g}"
        rows.append(dict.fromkeys(labels) | row.labels | {"n": row.n} | cells)
    if more := len(summary.rows) - len(shown):
        rows.append({labels[0]: f"{more:,} more rows in summary.csv"})
    return rows


def section(summary: Summary, folder: Path) -> Section:
    """The table as part of a page."""
    return Section(
        f"Results in {folder.resolve().name}",
        warnings=[f"Partial: {entry.task} is missing ({entry.why})." for entry in summary.missing],
        text=["Mean ± standard deviation over n seeds.", *summary.notes],
        table=readable(summary),
    )


def write(summary: Summary, folder: Path) -> list[Path]:
    """Writes the three files. Where a file of the user's has such a name, ours gets a number."""
    texts = {
        "summary.csv": _csv(summary),
        "summary.json": summary.model_dump_json(),
        "summary.html": render(folder.resolve().name, [section(summary, folder)]),
    }
    files = {ownership.free_name(folder / name): text for name, text in texts.items()}
    for file, text in files.items():
        ownership.write_text(file, text)
    return list(files)


def _csv(summary: Summary) -> str:
    rows, text = summary.rows, io.StringIO()
    labels = columns([row.labels for row in rows])
    scores = columns([row.values for row in rows])
    spreads = columns([row.spread for row in rows])
    writer = csv.writer(text)
    writer.writerow(map(_as_text, [*labels, "n", "complete", *scores, *(f"{name}_std" for name in spreads)]))
    for row in rows:
        about = [*(_as_text(row.labels.get(name)) for name in labels), row.n, summary.complete]
        writer.writerow([*about, *map(row.values.get, scores), *map(row.spread.get, spreads)])
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula; a leading apostrophe keeps it text."""
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        try:
            float(value)
        except ValueError:
            return "'" + value
    return value
