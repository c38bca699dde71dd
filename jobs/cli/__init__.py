"""The command line. A command builds its job, and imports it only then, so that --help and status start at once."""

import typer

from jobs.cli import cluster, parsing
from jobs.cli.calls import carry_out

app = typer.Typer(
    help="Train flow models on anything from a laptop to a Slurm cluster.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    result_callback=carry_out,
)
app.add_typer(parsing.app)
app.add_typer(cluster.app)
