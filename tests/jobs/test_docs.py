"""The manual's commands and links."""

import re
import shlex

import pytest
import typer

from jobs.cli import app
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for line in re.findall(r"^eddyline (.*)", text.replace("\\\n", ""), re.MULTILINE):
        words, command = shlex.split(line, comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)
    for name, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", text):
        assert (page.parent / name).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / name).read_text().lower()
