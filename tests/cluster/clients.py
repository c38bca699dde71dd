"""Slurm's commands and ours, as the cluster tests use them."""

import json
import subprocess

from tests.support import cli, cli_json


def slurm(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def submit(folder, *arguments, cluster="slurm", **options):
    return cli("submit", "--cluster", cluster, "--dir", folder, *arguments, **options)


def ids(folder):
    return json.loads((folder / "submitted.json").read_text())


def states(folder):
    return {row["task"]: row for row in cli_json("status", folder)["tasks"]}


def settled(folder):
    cli("status", folder, "--wait", status=None)
    return states(folder)


def profile(folder, **values):
    (folder / "site.yaml").write_text(json.dumps(values))
    return folder / "site.yaml"
