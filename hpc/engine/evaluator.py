"""What a method gives to `evaluate`. This module imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from datastore.format.metadata import Record

#: One item's sums and counts, as JSON values. A number that is not finite comes back as None.
Sums = dict[str, Any]
#: What a method's figures need of an evaluation, as JSON values.
Details = dict[str, Any]


class Row(Record):
    """One line of a results table. Rows with the same labels are compared across seeds."""

    labels: dict[str, int | float | str]
    #: A score that is not finite is None. One with a dot in its name, such as rmse.u, is a detailed one.
    values: dict[str, int | float | None]


class Evaluator(ABC):
    """An evaluation as independent items. Making one, and `summarise`, should need no torch."""

    #: One name per item, usable as a file name.
    names: list[str]
    #: The frames that are scored.
    frames: Sequence[range]
    notes: Sequence[str] = ()
    #: How long each item takes, in any unit, if they differ.
    costs: Sequence[float] | None = None
    #: Whether a score measures time, so that each kind of device has a result of its own.
    timed: bool = False

    @abstractmethod
    def score(self, model: Any, item: int) -> Sums:
        """One item's sums. They must not depend on which items were scored before."""

    @abstractmethod
    def summarise(self, items: list[Sums]) -> tuple[list[Row], Details]:
        """The table, and what the figures need, from every item's sums in order."""
