"""The training loop: step, log, validate, save, and stop when every rank agrees to."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from datastore.common.communicator import on_leader
from datastore.common.errors import Failure, Stopped
from datastore.common.progress import Progress
from hpc.engine.backend import Backend, moment_names, trainable
from hpc.engine.checkpoints import Saver
from hpc.engine.devices import autocast
from hpc.engine.metrics_logger import MetricsLogger
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.request import Request
from hpc.engine.run import State
from hpc.engine.stepper import Stepper
from hpc.engine.stop import Stop
from hpc.engine.task import Task, Weights

#: A cautious guess at a shared file system, for the time to allow a save before a deadline.
_SAVE_BYTES_PER_SECOND = 100e6


@dataclass
class Loop:
    request: Request
    task: Task
    model: nn.Module
    ema: nn.Module
    dtype: torch.dtype
    backend: Backend
    stepper: Stepper
    feed: Prefetcher
    ranks: ProcessGroup
    stop: Stop
    progress: Progress
    state: State
    #: Rank 0 alone has these.
    journal: MetricsLogger | None = None
    saver: Saver | None = None

    def __post_init__(self) -> None:
        self._train, self._total = self.request.recipe.train, self.request.total
        every = self._train.validate_every
        self._validate_every = max(1, self._total // 10) if every is None else every
        self._save_seconds = 4 * sum(p.nbytes for p in self.model.parameters()) / _SAVE_BYTES_PER_SECOND
        self._began = self._saved_at = time.monotonic()

    def run(self) -> None:
        state, first = self.state, self.state.step
        stopping = False
        if self.saver:
            keys, parameters = moment_names(self._train), trainable(self.model)
            self.saver.reserve(
                self._parts({f"{name}/{key}": p.detach() for name, p in parameters.items() for key in keys})
            )
        if self._validation_due():  # it was interrupted last time
            stopping = not self._validate()
            self._save()
        while state.step < self._total and not stopping:
            with self._profiled(state.step - first):
                stopping, save = self._step()
            if self._validation_due() and not stopping:
                stopping = not self._validate()
            if save or stopping or state.step in (self._total, state.best_step):
                self._save()
        on_leader(self.ranks, self.saver.wait if self.saver else lambda: None)
        if state.step < self._total or self._validation_due():
            reason = next(filter(None, self.ranks.allgather(self.stop.reason())), "the deadline")
            message = f"stopped by {reason} at step {state.step} of {self._total}, and saved"
            self.progress.say(message, shown=False)
            raise Stopped(message, state.step)

    def _step(self) -> tuple[bool, bool]:
        """Takes a step, and says whether the ranks have agreed to stop, and to save."""
        state, waited = self.state, self.feed.waited
        self._began = time.monotonic()
        outcome = self.stepper.step(state, self._flags)
        seconds = time.monotonic() - self._began
        state.seconds += seconds
        if outcome.fault:
            outcome.values["skipped"] = outcome.fault
            self.progress.say(f"Step {state.step} was skipped: {outcome.fault} is not finite.")
        if self.journal and self.saver:
            self.journal.step(state.step, outcome.values, seconds, self.feed.waited - waited)
            self.saver.check()
        if outcome.fault and (
            state.skips >= self._train.max_skips or (not state.updates and state.step == self._total)
        ):
            raise Failure(
                f"{outcome.fault} is not finite at step {state.step}, and no step has been sound since step "
                f"{state.step - state.skips}. None reached the weights. Lower train.lr or raise engine.precision."
            )
        return outcome.flags[0], outcome.flags[1] or state.step % self._train.checkpoint_every == 0

    def _flags(self) -> list[float]:
        """This rank's wishes to stop and to save. The deadline must leave time for another such step, and a save."""
        now = time.monotonic()
        stop = self.stop.reason(2 * (now - self._began) + self._save_seconds)
        return [float(stop is not None), float(now > self._saved_at + 60 * self._train.checkpoint_minutes)]

    def _validation_due(self) -> bool:
        step, every = self.state.step, self._validate_every
        wanted = bool(every and self.task.validations) and (step % every == 0 or step == self._total)
        return wanted and self.state.validated < step

    def _validate(self) -> bool:
        """Scores each item once with the EMA. Returns False, having recorded nothing, if asked to stop meanwhile."""
        ranks, state, items = self.ranks, self.state, self.task.validations
        self._share_buffers()
        self.ema.eval()
        mine = []
        for item in range(ranks.rank, items + ranks.rank, ranks.size):
            self._began = time.monotonic()
            if item < items:
                with torch.no_grad(), autocast(ranks.device, self.dtype):
                    mine.append(self.task.validate(self.ema, item))
            if item - ranks.rank + ranks.size < items and ranks.sum(self._flags())[0]:
                return False
        if ranks.leader:
            with torch.no_grad(), autocast(ranks.device, self.dtype):
                self.task.preview(self.ema, self.request.run.path / "previews" / f"step-{state.step}.png")
        self.model.train()
        scored = [scores for share in ranks.allgather(mine) for scores in share]
        means = {name: sum(scores[name] for scores in scored) / items for name in scored[0]}
        state.validated = state.step
        if self.task.best and means[self.task.best] < (math.inf if state.best_score is None else state.best_score):
            state.best_step, state.best_score = state.step, means[self.task.best]
        if self.journal:
            self.journal.validation(
                state.step, state.seconds, {n: v if math.isfinite(v) else None for n, v in means.items()}
            )
        return True

    def _share_buffers(self) -> None:
        for average, current in zip(self.ema.buffers(), self.model.buffers(), strict=True):
            average.copy_(current)

    def _parts(self, moments: Weights) -> dict[str, Weights]:
        parts = {"model": self.model.state_dict(), "optimizer": moments}
        return parts if self.ema is self.model else parts | {"ema": self.ema.state_dict()}

    def _save(self) -> None:
        self._share_buffers()
        parts = self._parts(self.backend.moments())
        if self.saver:
            self.saver.save(self.state, parts)
        self._saved_at = time.monotonic()

    @contextmanager
    def _profiled(self, taken: int) -> Iterator[None]:
        """Traces the third step of this start, by when caches and kernels are warm, or the last of a shorter one."""
        last_chance = taken < 2 and self.state.step + 1 == self._total
        if not (self.request.profile and (taken == 2 or last_chance)):
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        trace = self.request.run.path / f"trace-rank-{self.ranks.rank}.json"
        profiler.export_chrome_trace(str(trace))
        self.progress.say(f"Wrote a trace of step {self.state.step} to {trace}")
