"""A forecast into a store. The members of an ensemble are items of work, which ranks and array tasks can share."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from datastore import Store
from datastore.common.atomic_io import value_digest
from datastore.common.progress import Progress
from datastore.convert import writer
from datastore.convert.computed import Computed
from hpc.engine.stop import Stop
from hpc.inference.trained import Trained
from hpc.inference.work_queue import WorkQueue


class Forecasting:
    """`steps` frames from frame `start` of a store, into the store `out`. Making one checks that, without torch."""

    def __init__(
        self, trained: Trained, store: Store, *, start: int | None, steps: int, out: Path, overwrite: bool
    ) -> None:
        self.trained, self.path, self._store, self._steps, self._overwrite = trained, out, store, steps, overwrite
        self._forecast = trained.method.forecast(trained.recipe, store, start, steps)
        self.members = self._forecast.members
        self._merged = self._origin(self._saved_frames)
        writer.check_target(self._merged, out, overwrite)
        digest = value_digest([self._merged.fingerprint(), self._merged.upstream])
        folder = out.absolute().with_name(f".{out.absolute().name}-{digest[:8]}.parts")
        self.queue = WorkQueue(folder, [f"member-{member}" for member in range(self.members)], ".npy")

    def single(self, load: Callable[[], Any]) -> Computed:
        """A forecast of one member, for `datastore.convert.writer` to compute as it writes. `load` gives the model."""
        return self._origin(lambda: self._frames(load(), 0))

    def _origin(self, frames: Callable[[], Iterator[np.ndarray]]) -> Computed:
        trained, store, layout = self.trained, self._store, self._forecast.layout()
        layout.parameters |= trained.provenance() | {"from": str(store.path.resolve())}
        layout.notes += trained.store_notes(store)
        source = store.identity().model_copy(update={"splits": ""})  # a forecast is the same however that is split
        inputs, constants = [store.path, trained.file], self._forecast.constants()
        return Computed("the forecast", layout, frames, inputs=inputs, upstream=source.digest(), constants=constants)

    def _frames(self, model: Any, member: int) -> Iterator[np.ndarray]:
        return itertools.islice(self._forecast.frames(model, member), self._steps)

    def _saved_frames(self) -> Iterator[np.ndarray]:
        for file in self.queue.files:
            with file.open("rb") as saved:
                for _ in range(self._steps):
                    yield np.load(saved)

    def run(self, part: tuple[int, int], load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        """Forecasts the members that are left of part i of n, given as (i, n). `load` gives the model."""

        def forecast(model: Any, member: int, file: Path) -> None:
            with file.open("wb") as saved:
                for frame in self._frames(model, member):
                    np.save(saved, frame)

        if not writer.is_complete(self._merged, self.path):
            self.queue.run(part, load, forecast, stop, progress)

    def merge(self) -> Store | None:
        """The store, which is written if it is new; or None while that is left to another part."""
        if not (writer.is_complete(self._merged, self.path) or self.queue.merge(self._write)):
            return None
        return Store(self.path)

    def _write(self) -> None:
        writer.write(self._merged, self.path, writer.WriteOptions(overwrite=self._overwrite))
