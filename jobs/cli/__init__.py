"""The command line. Commands import what they need when they run, so that --help and status start at once."""

import typer

from jobs.cli import cluster, data, inference, runs

app = typer.Typer(
    help="Train flow models on anything from a laptop to a Slurm cluster.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
app.add_typer(runs.app)
app.add_typer(inference.app)
app.add_typer(cluster.app)
