"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what Eddyline wrote there before.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", show_default=False)]
StorePath = Annotated[Path, Argument(metavar="STORE")]
OtherStore = Annotated[Path | None, Option(help="The store to read. [default: the one that the run trained on]")]
RunReference = Annotated[str, Argument(metavar="RUN", help="A run folder, or RUN:best, RUN:last or RUN:step-N.")]
AllowMismatch = Annotated[bool, Option("--allow-mismatch", help="Accept a store with another spacing or time step.")]
Nproc = Annotated[int, Option(min=1, help="Start this many ranks on this machine.")]
TimeLimit = Annotated[str | None, Option(help="Save and stop before this much time has passed: minutes or H:MM:SS.")]
Part = Annotated[str | None, Option(metavar="I/N", help="Do only part I (from 0) of N. The last to finish merges.")]


def settings(overrides: list[str] | None) -> dict[str, Any]:
    """The KEY=VALUE arguments as nested settings."""
    from jobs.recipes import parse_overrides

    return parse_overrides(overrides or [])
