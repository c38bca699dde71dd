"""What a method gives to `evaluate`."""

from collections.abc import Sequence
from typing import Any, Protocol, TypedDict

Record = dict[str, Any]


class Row(TypedDict):
    """One line of a results table. Rows with the same labels are compared across seeds."""

    labels: dict[str, Any]
    values: dict[str, float | None]


class Evaluator(Protocol):
    """An evaluation as independent items. Making one, and `summarise`, need no torch."""

    #: One name per item, usable as a file name.
    names: list[str]
    #: The frames that are scored.
    frames: Sequence[range]
    notes: list[str]
    #: How long each item takes, in any unit, if they differ.
    costs: Sequence[float] | None = None

    def score(self, model: Any, item: int) -> Record:
        """Sums and counts, as JSON values. They must not depend on which items were scored before."""

    def summarise(self, records: list[Record]) -> tuple[list[Row], dict[str, Any]]:
        """The table, and what the method's figures need, from every item's record in order."""
