"""Samples from a generative model, drawn in fixed blocks and merged into a store or a picture."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.common import atomic_io
from datastore.common.progress import Progress
from datastore.convert import writer
from datastore.convert.computed import Computed
from hpc.engine.stop import Stop
from hpc.inference.trained import Trained
from hpc.inference.work_queue import WorkQueue

_MOST_IN_A_PICTURE = {"points": 1_000_000}


class Sampling:
    def __init__(self, reference: str, count: int, out: Path, overrides: dict[str, Any], overwrite: bool) -> None:
        self.trained = trained = Trained(reference, overrides)
        self.path, self._overwrite, self._picture = out, overwrite, out.suffix.lower() == ".png"
        self._drawer = trained.method["sampling"](trained.recipe, trained.card["data"], count)
        layout = self._drawer.layout()
        layout.parameters |= trained.provenance()
        self._origin = Computed("the sampler", layout, self._frames)
        self._digest = self._origin.fingerprint()
        if not self._picture:
            writer.check_target(self._origin, out, overwrite)
        elif count > (most := _MOST_IN_A_PICTURE.get(layout.kind, 1024)):
            raise InputError(f"a picture holds at most {most:,} samples. Name a store instead of {out}.")
        elif out.exists() and not overwrite and not self._finished():
            raise InputError(f"{out} exists. Choose a new name, or pass --overwrite.")
        folder = out.absolute().with_name(f".{out.absolute().name}-{self._digest[:8]}.parts")
        self.parts = WorkQueue(folder, [f"block-{block}" for block in range(self._drawer.blocks)], ".npy")

    def _finished(self) -> bool:
        if self._picture:
            return self.path.is_file() and self._digest.encode() in self.path.read_bytes()
        return (self.path / "zarr.json").exists() and Store(self.path).attrs["provenance"][
            "fingerprint"
        ] == self._digest

    def _frames(self) -> Iterator[np.ndarray]:
        for file in self.parts.files:
            yield from np.load(file)

    def run(self, part: tuple[int, int], load: Callable[[], Any], stop: Stop, progress: Progress) -> None:
        if not self._finished():
            self.parts.run(
                part, load, lambda model, block, file: np.save(file, self._drawer.draw(model, block)), stop, progress
            )

    def merge(self) -> dict[str, Any] | None:
        """A description of the output, which is written if it is new; or None while that is left to another part."""
        if not self._finished():
            if self.parts.missing():
                return None
            with ExitStack() as stack:
                try:
                    stack.enter_context(atomic_io.locked(self.parts.folder / ".lock", "merging"))
                except (InputError, FileNotFoundError):
                    return None
                if self._picture:
                    self.trained.method["picture"](np.stack(list(self._frames())), self.path, self._digest)
                else:
                    writer.write(self._origin, self.path, writer.Job(overwrite=self._overwrite))
            self.parts.clear()
        return {"samples": self._origin.layout.frames, **self._origin.layout.parameters}
