"""Work that comes in named items, each of which leaves a file.

Interrupted work therefore continues, and any number of ranks or array tasks can share it without talking.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common.atomic_io import remove_partial, replacing
from datastore.common.errors import Stopped
from datastore.common.locking import locked
from datastore.common.progress import Progress
from hpc.engine.stop import Stop


class WorkQueue:
    """Items whose files lie in `folder`. `costs` are their times in any unit, if those differ."""

    def __init__(self, folder: Path, names: Sequence[str], suffix: str, costs: Sequence[float] | None = None) -> None:
        self.folder, self.files = folder, [folder / f"{name}{suffix}" for name in names]
        self._costs = costs or [1] * len(names)

    def missing(self) -> list[int]:
        """The items that are not done."""
        return [item for item, file in enumerate(self.files) if not file.exists()]

    def share(self, part: int, parts: int) -> list[int]:
        """One part's items. The costliest are dealt first, each to the part that has least so far."""
        loads, mine = [0.0] * min(parts, len(self.files)), []
        for item in sorted(range(len(self.files)), key=lambda item: -self._costs[item]):
            lightest = loads.index(min(loads))
            loads[lightest] += self._costs[item]
            if lightest == part:
                mine.append(item)
        return mine

    def run(
        self,
        part: tuple[int, int],
        load: Callable[[], Any],
        make: Callable[[Any, int, Path], None],
        stop: Stop,
        progress: Progress,
    ) -> None:
        """Calls make(model, item, file) for those of a part's items that are not yet done. `load` gives the model."""
        mine, model = [item for item in self.share(*part) if not self.files[item].exists()], cache(load)
        for done, item in enumerate(mine):
            progress.update(done, len(mine))
            if reason := stop.reason():
                finished = len(self.files) - len(self.missing())
                raise Stopped(f"stopped by {reason} with {finished} of {len(self.files)} items done", finished)
            with replacing(self.files[item]) as scratch:
                make(model(), item, scratch)
            progress.update(done + 1, len(mine))

    def merge(self, write: Callable[[], object]) -> bool:
        """Calls `write` and clears the queue. False if items are missing, or another part is merging them."""
        if self.missing():
            return False
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / ".lock", "merging"))
            except (InputError, FileNotFoundError):
                return False
            write()
        self.clear()
        return True

    def clear(self) -> None:
        """Deletes the items' files, and the folder if nothing else is in it."""
        for file in self.files:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            remove_partial(self.folder)
            self.folder.rmdir()
