"""The one training loop: step, log, validate, save, and stop when every rank agrees to."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datastore.common.atomic_io import value_digest
from datastore.common.communicator import on_leader
from datastore.common.errors import Failure, Stopped
from datastore.common.progress import Progress
from hpc.engine.backend import Backend, state_keys, trainable
from hpc.engine.checkpoints import Checkpointer
from hpc.engine.devices import autocast, true_float32
from hpc.engine.metrics_logger import MetricsLogger, StepResult
from hpc.engine.model import Model
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.randomness import generator
from hpc.engine.request import Request
from hpc.engine.run import State
from hpc.engine.stop import Stop
from hpc.engine.task import Task, Weights
from hpc.engine.weights import load_strictly, read_weights, tensors_of

#: A cautious guess at a shared file system, for the time to allow a save before a deadline.
_SAVE_BYTES_PER_SECOND = 100e6
#: fp16's loss scale doubles after this many updates, as in torch's GradScaler.
_SCALE_GROWTH_STEPS = 2000


@dataclass(kw_only=True)
class Trainer:
    """Trains a model from `state` to the end of the request. Every rank has one, and they move in step.

    `hpc.engine.start` builds it. `train_step` is one whole step, and `run` is the loop around that.
    """

    request: Request
    task: Task[Any, Any]
    model: Model
    #: The exponential moving average of the weights, which is what gets validated and used; or the model itself.
    ema: Model
    dtype: torch.dtype
    backend: Backend
    prefetcher: Prefetcher
    group: ProcessGroup
    stop: Stop
    state: State
    progress: Progress
    #: Rank 0 alone has these.
    logger: MetricsLogger | None = None
    checkpointer: Checkpointer | None = None
    #: Whether to save after the first step, because the model took long to create.
    save_at_once: bool = False

    def __post_init__(self) -> None:
        recipe = self.request.recipe
        self._train, self._total = recipe.train, self.request.total
        self._validate_every = recipe.validation_interval(self.request.store)
        self._fp16 = self.dtype == torch.float16
        self._parameters = trainable(self.model)
        self._weights: list[Tensor] = list(self._parameters.values())
        self._averages: list[Tensor] = [self.ema.get_parameter(name) for name in self._parameters]
        norms = [module for module in self.model.modules() if getattr(module, "track_running_stats", False)]
        self._running_statistics = [buffer for module in norms for buffer in module.buffers()]
        self._dropout_seed = int(generator(recipe.seed, "dropout", self.group.rank).integers(1 << 31))
        # A checkpoint holds the weights, their EMA and two moments.
        self._save_seconds = 4 * sum(weight.nbytes for weight in self._weights) / _SAVE_BYTES_PER_SECOND
        self._began = self._saved_at = time.monotonic()

    def run(self) -> None:
        """Trains to the last step; or saves and raises Stopped."""
        state, first = self.state, self.state.step
        if self.checkpointer:
            shapes = {f"{n}/{key}": p.detach() for n, p in self._parameters.items() for key in state_keys(self._train)}
            self.checkpointer.reserve(self._checkpoint_parts(shapes), trained=self._parameters.keys())
        stopping = False
        if state.step < self._total:
            stopping = not self._review_best()
        if self._validation_due() and not stopping:  # it was interrupted last time
            stopping = not self._validate()
            self._save()
        while state.step < self._total and not stopping:
            with self._profiled(state.step - first):
                result = self._logged_step()
            stopping = result.stop
            if self._validation_due() and not stopping:
                stopping = not self._validate()
            periodic = result.save or state.step % self._train.checkpoint_every == 0
            is_last, is_best = state.step == self._total, state.step == state.best_step
            if periodic or stopping or is_last or is_best:
                self._save()
        on_leader(self.group, self.checkpointer.wait if self.checkpointer else lambda: None)
        if state.step < self._total or self._validation_due():
            reason = next(filter(None, self.group.allgather(self.stop.reason())), "the deadline")
            message = f"stopped by {reason} at step {state.step} of {self._total}, and saved"
            self.progress.say(message, shown=False)
            raise Stopped(message, state.step)

    def train_step(self) -> StepResult:
        """Advances `state` by one step: gradient, clipping, update and EMA. A step that is not finite is dropped."""
        state, train = self.state, self._train
        running_statistics = [buffer.clone() for buffer in self._running_statistics]
        loss_scale = state.loss_scale if self._fp16 else 1.0
        while True:
            result = self._gradient(loss_scale)
            if result.fault is None:
                break
            self.backend.discard()
            for buffer, before in zip(self._running_statistics, running_statistics, strict=True):
                buffer.copy_(before)
            if loss_scale <= 1 or not math.isfinite(result.terms["loss"]):
                state.step += 1
                state.skips += 1
                return result
            loss_scale /= 2  # fp16 overflowed. A step is a pure function, so it is simply taken again.

        clipping = min(1.0, train.clip / (result.grad_norm + 1e-6)) if train.clip else 1.0
        self.backend.update(result.lr, clipping / loss_scale)
        if self.ema is not self.model:
            with torch.no_grad():
                torch._foreach_lerp_(self._averages, self._weights, 1 - train.ema_at(state.updates))
        state.step += 1
        state.updates += 1
        state.skips = 0
        if self._fp16:
            state.loss_scale = 2 * loss_scale if state.updates % _SCALE_GROWTH_STEPS == 0 else loss_scale
        return result

    def _gradient(self, loss_scale: float) -> StepResult:
        """Leaves the gradient of the global batch, times `loss_scale`, in the back end."""
        step, group, shares = self.state.step, self.group, self.prefetcher.shares
        seed = torch.cuda.manual_seed if group.device.type == "cuda" else torch.default_generator.manual_seed
        seed((self._dropout_seed + step) % (1 << 32))
        passes = []
        for part, share in enumerate(shares):
            batch = self.prefetcher.get(step, part)
            weight = share * group.size * loss_scale  # the back end averages over the ranks, where a sum is wanted
            with true_float32(group.device, self.dtype):
                terms = self.backend.backward(batch, weight, last=part == len(shares) - 1)
            passes.append(share * torch.stack([term.detach().double() for term in terms.values()]))
        # Everything is read in one piece, which is the step's one wait for the device.
        on_device = torch.cat([torch.stack(passes).sum(0), self.backend.squared_norm_share()[None]])
        local = on_device.tolist()
        # Each rank's wishes to stop and to save travel with those sums, in the one message besides the gradients.
        wishes = [float(self._must_stop()), float(self._must_save())]
        *totals, squared_norm, stops, saves = group.sum(local + wishes)
        result = StepResult(
            terms=dict(zip(terms, totals, strict=True)),
            grad_norm=math.sqrt(squared_norm) / loss_scale,
            lr=self._train.lr_at(step, self._total),
            stop=stops > 0,
            save=saves > 0,
        )
        if not (math.isfinite(result.terms["loss"]) and math.isfinite(result.grad_norm)):
            result.fault = self._locate_fault(local[list(terms).index("loss")])
        return result

    def _locate_fault(self, local_loss: float) -> str:
        losses = self.group.allgather(local_loss)
        if bad := [str(rank) for rank, loss in enumerate(losses) if not math.isfinite(loss)]:
            return f"the loss on rank {', '.join(bad)}"
        names = [name for name, p in self._parameters.items() if p.grad is not None and not p.grad.isfinite().all()]
        return f"the gradient of {names[-1]}" if names else "the gradient"

    def _must_stop(self) -> bool:
        """The deadline must leave time for another piece of work like the current one, and a save."""
        return self.stop.reason(2 * (time.monotonic() - self._began) + self._save_seconds) is not None

    def _must_save(self) -> bool:
        return self.save_at_once or time.monotonic() > self._saved_at + 60 * self._train.checkpoint_minutes

    def _logged_step(self) -> StepResult:
        state, waited = self.state, self.prefetcher.waited
        self._began = time.monotonic()
        result = self.train_step()
        seconds = time.monotonic() - self._began
        state.seconds += seconds
        if result.fault:
            self.progress.say(f"Step {state.step} was skipped: {result.fault} is not finite.")
        if self.logger and self.checkpointer:
            self.logger.step(state.step, result, seconds, self.prefetcher.waited - waited)
            self.checkpointer.check()
        never_updated = state.step == self._total and not state.updates
        if result.fault and (state.skips >= self._train.max_skips or never_updated):
            raise Failure(
                f"{result.fault} is not finite at step {state.step}, and no step has been sound since step "
                f"{state.step - state.skips}. None reached the weights. Lower train.lr or raise engine.precision."
            )
        return result

    def _validates(self) -> bool:
        return bool(self._validate_every and self.task.validations)

    def _validation_due(self) -> bool:
        step = self.state.step
        if not self._validates() or self.state.validated >= step:
            return False
        return step % self._validate_every == 0 or step == self._total

    def validation_scores(self) -> dict[str, float] | None:
        """The EMA's mean scores, with each item scored by one rank; or None if asked to stop meanwhile."""
        group, items = self.group, self.task.validations
        self.ema.eval()
        mine = []
        for first in range(0, items, group.size):
            if first and group.sum([float(self._must_stop())])[0]:
                return None
            self._began = time.monotonic()
            if first + group.rank < items:
                with torch.no_grad(), autocast(group.device, self.dtype):
                    mine.append(self.task.validate(self.ema, first + group.rank))
        self.model.train()
        scored = [scores for share in group.allgather(mine) for scores in share]
        return {name: sum(scores[name] for scores in scored) / items for name in scored[0]}

    def _validate(self) -> bool:
        """Validates this step. Returns False, having recorded nothing, if asked to stop meanwhile."""
        state = self.state
        self._share_buffers()
        scores = self.validation_scores()
        if scores is None:
            return False
        state.validated = state.step
        if self.task.best and scores[self.task.best] < (math.inf if state.best_score is None else state.best_score):
            state.best_step, state.best_score = state.step, scores[self.task.best]
            state.criterion = self._criterion()
        if self.logger:
            self.ema.eval()
            with torch.no_grad(), autocast(self.group.device, self.dtype):
                self.task.preview(self.ema, self.request.run.previews / f"step-{state.step}.png")
            self.model.train()
            self.logger.validation(state.step, state.seconds, scores)
        return True

    def _criterion(self) -> str:
        return value_digest([self.task.best, self.request.recipe.evaluate.model_dump(mode="json")])

    def _review_best(self) -> bool:
        """Keeps an earlier start's best only as far as the coming steps will be compared with it, and fairly.

        Returns False, having changed nothing, if asked to stop meanwhile.
        """
        state, run = self.state, self.request.run
        if state.best_step is None or (self._validates() and state.criterion == self._criterion()):
            return True
        if not (self._validates() and self.task.best):
            state.best_step = state.best_score = None
            return True
        current = {name: tensor.to("cpu", copy=True) for name, tensor in tensors_of(self.ema).items()}
        best = run.averaged(state.best_step) if run.checkpoint(state.best_step).exists() else run.weights
        load_strictly(self.ema, read_weights(best), best)
        scores = self.validation_scores()
        load_strictly(self.ema, current, run.path)
        if scores is None:
            return False
        score = scores[self.task.best]
        state.best_score, state.criterion = score if math.isfinite(score) else None, self._criterion()
        return True

    def _share_buffers(self) -> None:
        for average, current in zip(self.ema.buffers(), self.model.buffers(), strict=True):
            average.copy_(current)

    def _checkpoint_parts(self, optimizer_state: Weights) -> dict[str, Weights]:
        parts = {"model": tensors_of(self.model), "optimizer": optimizer_state}
        return parts if self.ema is self.model else parts | {"ema": tensors_of(self.ema)}

    def _save(self) -> None:
        self._share_buffers()
        parts = self._checkpoint_parts(self.backend.optimizer_state())
        if self.checkpointer:
            self.checkpointer.save(self.state, parts)
        self._saved_at, self.save_at_once = time.monotonic(), False

    @contextmanager
    def _profiled(self, taken: int) -> Iterator[None]:
        """Traces the third step of this start, by when caches and kernels are warm, or the last of a shorter one."""
        last_chance = taken < 2 and self.state.step + 1 == self._total
        if not (self.request.profile and (taken == 2 or last_chance)):
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        trace = self.request.run.path / f"trace-rank-{self.group.rank}.json"
        profiler.export_chrome_trace(str(trace))
        self.progress.say(f"Wrote a trace of step {self.state.step} to {trace}")
