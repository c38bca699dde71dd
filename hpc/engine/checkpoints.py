"""Saves checkpoints in the background: snapshot, write, sync, rename into place, and only then prune."""

import dataclasses
import shutil
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from datastore import InputError
from datastore.common import atomic_io
from datastore.common.errors import Failure
from hpc.engine.metadata import WeightsMetadata
from hpc.engine.run import Run, State, write_manifest
from hpc.engine.run_files import remove_checkpoint
from hpc.engine.task import Weights
from hpc.engine.weights import write_weights


class Checkpointer:
    """Writes a run's checkpoints, on rank 0 alone. Their parts are `model`, `optimizer` and, if there is one, `ema`."""

    def __init__(self, run: Run, metadata: WeightsMetadata, trained_frames: np.ndarray, keep: int) -> None:
        self._run, self._metadata, self._trained_frames, self._keep = run, metadata, trained_frames, keep
        self._pool = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None
        self._snapshot: dict[str, Weights] = {}
        self._trained: Collection[str] = ()

    def reserve(self, parts: dict[str, Weights], trained: Collection[str]) -> None:
        """Sets aside buffers like these tensors, in the background, since touching fresh memory costs more than a copy.

        `trained` names the model's tensors that must stay finite. Others, such as an attention mask, need not.
        """
        self._trained = trained

        def allocate() -> None:
            for part, tensors in parts.items():
                self._snapshot[part] = {
                    n: torch.empty_like(t, device="cpu", pin_memory=t.is_cuda) for n, t in tensors.items()
                }
                for buffer in self._snapshot[part].values():
                    buffer.numpy().fill(0)

        self._pending = self._pool.submit(allocate)

    def save(self, state: State, parts: dict[str, Weights]) -> None:
        """Returns once the tensors are copied."""
        self.wait()
        for part, tensors in parts.items():
            for name, tensor in tensors.items():
                self._snapshot[part][name].copy_(tensor)
        self._pending = self._pool.submit(self._write, dataclasses.replace(state))

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Lets the last save end, without raising its error."""
        self._pool.shutdown()

    def _write(self, state: State) -> None:
        run, step = self._run, state.step
        for log in (run.metrics, run.validation):
            atomic_io.sync(log)
        if run.checkpoint(step).exists():  # saved when its validation was interrupted; only the state has moved on
            write_manifest(run.checkpoint(step), state, run.manifest(step).files)
        else:
            for name, tensor in self._snapshot["model"].items():
                if name in self._trained and not np.isfinite(tensor.numpy()).all():
                    raise Failure(f"{name} overflowed by step {step}, so no checkpoint was written. Lower train.lr.")
            metadata = self._metadata.model_copy(update={"step": step})
            with atomic_io.replacing(run.checkpoint(step)) as scratch:
                scratch.mkdir()
                for part, tensors in self._snapshot.items():
                    frames = None if part == "optimizer" else self._trained_frames
                    write_weights(scratch / f"{part}.safetensors", tensors, metadata, frames)
                write_manifest(scratch, state, {file.name: atomic_io.file_digest(file) for file in scratch.iterdir()})
        publish(run, state.best_step or step)
        self._prune()

    def _prune(self) -> None:
        steps = self._run.steps()
        kept: set[int | None] = set(steps[: self._keep])
        for step in steps[: self._keep]:  # a fall-back to an older checkpoint needs the best of its day
            with suppress(InputError, OSError):
                kept.add(self._run.manifest(step).state.best_step)
        for step in steps:
            if step not in kept:
                remove_checkpoint(self._run.checkpoint(step))


def publish(run: Run, step: int) -> None:
    """Makes weights.safetensors the weights of `step`, unless it already is."""
    if not run.checkpoint(step).exists():  # someone removed it to free space; the published weights remain
        return
    source = run.averaged(step)
    if run.weights.exists() and atomic_io.file_digest(run.weights) == run.manifest(step).files[source.name]:
        return
    with atomic_io.replacing(run.weights) as scratch:
        shutil.copyfile(source, scratch)
