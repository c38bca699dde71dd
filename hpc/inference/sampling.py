"""Samples from a generative model, drawn in fixed blocks and merged into a store or a picture."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict

from datastore import InputError
from datastore.common import ownership
from datastore.common.progress import Progress
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.format.metadata import Record
from hpc.engine.metadata import Json
from hpc.engine.stop import Stop
from hpc.inference.trained import Trained
from hpc.inference.work_queue import WorkQueue

_MOST_POINTS_IN_A_PICTURE, _MOST_FIELDS_IN_A_PICTURE = 1_000_000, 1024


class SamplingSummary(Record):
    """What `sample` reports: the number of samples, and beside it the method's settings that they depend on."""

    model_config = ConfigDict(extra="allow")

    samples: int


class Sampling:
    """The drawing of `count` samples into `out`: a .png, or else a store. Making one checks that, without torch."""

    def __init__(self, reference: str, count: int, out: Path, overrides: Json, overwrite: bool) -> None:
        self.trained = trained = Trained(reference, overrides)
        self.path, self._overwrite, self._is_picture = out, overwrite, out.suffix.lower() == ".png"
        self._sampler = trained.method.sampler(trained.recipe, trained.metadata.data, count)
        layout = self._sampler.layout()
        layout.parameters |= trained.provenance()
        self._origin = Computed("the sampler", layout, self._frames, inputs=[trained.file])
        self._digest = self._origin.fingerprint()
        if self._is_picture:
            self._check_picture(count, _MOST_FIELDS_IN_A_PICTURE if layout.space else _MOST_POINTS_IN_A_PICTURE)
        else:
            writer.check_target(self._origin, out, overwrite)
        folder = out.absolute().with_name(f".{out.absolute().name}-{self._digest[:8]}.parts")
        self.queue = WorkQueue(folder, [f"block-{block}" for block in range(self._sampler.blocks)], ".npy")

    def _check_picture(self, count: int, most: int) -> None:
        if count > most:
            raise InputError(f"a picture holds at most {most:,} samples. Name a store instead of {self.path}.")
        if self._finished():
            return
        ownership.check_file(self.path)
        if self.path.exists() and not self._overwrite:
            raise InputError(f"{self.path} exists. Choose a new name, or pass --overwrite.")

    def _finished(self) -> bool:
        if self._is_picture:
            return self.path.is_file() and self._digest.encode() in self.path.read_bytes()
        return writer.is_complete(self._origin, self.path)

    def _frames(self) -> Iterator[np.ndarray]:
        for file in self.queue.files:
            yield from np.load(file)

    def run(self, part: tuple[int, int], load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        """Draws what is left of part i of n, given as (i, n). `load` gives the model, if one is needed."""

        def draw(model: Any, block: int, file: Path) -> None:
            np.save(file, self._sampler.draw(model, block))

        if not self._finished():
            self.queue.run(part, load, draw, stop, progress)

    def merge(self) -> SamplingSummary | None:
        """A description of the output, which is written if it is new; or None while that is left to another part."""
        if not (self._finished() or self.queue.merge(self._write)):
            return None
        return SamplingSummary(samples=self._origin.layout.frames, **self._origin.layout.parameters)

    def _write(self) -> None:
        if self._is_picture:
            self._write_pictures()
        else:
            writer.write(self._origin, self.path, writer.WriteOptions(overwrite=self._overwrite))

    def _write_pictures(self) -> None:
        """The named file comes last, since it marks the work as done. The others take names that are free."""
        trained = self.trained
        pictures = trained.method.pictures(trained.recipe, np.stack(list(self._frames())), self._digest)
        for suffix in sorted(pictures, reverse=True):
            path = ownership.free_name(self.path.with_stem(self.path.stem + suffix)) if suffix else self.path
            with ownership.writing(path) as scratch:
                scratch.write_bytes(pictures[suffix])
