"""The processes that share one conversion."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Communicator(Protocol):
    """The part of an MPI communicator that is needed here."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, value: Any, /) -> list[Any]: ...


class SingleProcess:
    """The communicator of a process that works alone."""

    rank, size = 0, 1

    def allgather(self, value: Any, /) -> list[Any]:
        return [value]


def together(team: Communicator, work: Callable[[], T]) -> list[T]:
    """Every member's result. If any member fails, all raise its error, so that none waits for ever."""
    try:
        outcome: tuple[Any, Exception | None] = (work(), None)
    except Exception as error:
        outcome = (None, error)
    outcomes = team.allgather(outcome)
    for _, failure in (outcome, *outcomes):
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_leader(team: Communicator, work: Callable[[], T]) -> T:
    """Runs `work` on rank 0, and gives its result or its error to everyone."""
    results: list[Any] = together(team, lambda: work() if team.rank == 0 else None)
    return results[0]
