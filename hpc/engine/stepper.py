"""One training step: passes, agreement among ranks, clipping, the update and the EMA."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hpc.engine.backend import Backend, trainable
from hpc.engine.config import Recipe
from hpc.engine.prefetcher import Prefetcher
from hpc.engine.process_group import ProcessGroup
from hpc.engine.randomness import generator
from hpc.engine.run import State

_SCALE_GROWTH_STEPS = 2000


@dataclass
class Outcome:
    #: The loss terms, `grad_norm` before clipping, and `lr`.
    values: dict[str, Any] = field(default_factory=dict)
    #: For each flag passed in, whether any rank raised it.
    flags: list[bool] = field(default_factory=list)
    #: Where non-finite values were seen, if the update was dropped.
    fault: str | None = None


class Stepper:
    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        ema: nn.Module,
        backend: Backend,
        feed: Prefetcher,
        ranks: ProcessGroup,
        total: int,
    ) -> None:
        self._recipe, self._backend, self._feed, self._ranks, self._total = recipe, backend, feed, ranks, total
        self._scaled = recipe.engine.precision == "fp16"
        self._parameters = trainable(model)
        self._weights = list(self._parameters.values())
        self._averages = [] if ema is model else [ema.get_parameter(name) for name in self._parameters]
        tracking = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
        self._running = [buffer for module in tracking for buffer in module.buffers()]
        self._dropout_seed = int(generator(recipe.seed, "dropout", ranks.rank).integers(1 << 31))

    def step(self, state: State, flags: Any) -> Outcome:
        """Advances `state` by one step. `flags()` is sampled as late as it can be, and shared with all ranks."""
        outcome = self._attempt(state, flags)
        # fp16 overflows when its loss scale is too high. A step is a pure function, so it is simply taken again.
        while outcome.fault and self._scaled and state.loss_scale > 1 and outcome.values["loss"] is not None:
            state.loss_scale /= 2
            outcome = self._attempt(state, flags)
        state.step += 1
        state.skips = state.skips + 1 if outcome.fault else 0
        if not outcome.fault:
            if self._averages:
                with torch.no_grad():
                    torch._foreach_lerp_(self._averages, self._weights, 1 - self._recipe.train.ema_at(state.updates))  # type: ignore[arg-type]
            state.updates += 1
            if self._scaled and state.updates % _SCALE_GROWTH_STEPS == 0:
                state.loss_scale *= 2
        return outcome

    def _attempt(self, state: State, flags: Any) -> Outcome:
        train, ranks = self._recipe.train, self._ranks
        scale = state.loss_scale if self._scaled else 1.0
        running = [buffer.clone() for buffer in self._running]
        seed = (self._dropout_seed + state.step) % (1 << 32)
        (torch.cuda.manual_seed if ranks.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        passes = []
        for part in range(self._feed.passes):
            batch, weight = self._feed.get(state.step, part)
            terms = self._backend.accumulate(batch, weight * ranks.size * scale, part == self._feed.passes - 1)
            passes.append((weight, {name: value.detach() for name, value in terms.items()}))
        local = {name: sum(weight * terms[name].item() for weight, terms in passes) for name in passes[0][1]}
        totals = ranks.sum([*local.values(), *flags()])
        outcome = Outcome(dict(zip(local, totals, strict=False)), [count > 0 for count in totals[len(local) :]])
        outcome.values["lr"] = train.lr_at(state.step, self._total)

        def verdict(scaled_norm: float) -> float | None:
            norm = outcome.values["grad_norm"] = scaled_norm / scale
            if math.isfinite(norm) and math.isfinite(outcome.values["loss"]):
                return (min(1.0, train.clip / (norm + 1e-6)) if train.clip else 1.0) / scale
            outcome.fault = self._locate(local["loss"])
            return None

        self._backend.update(outcome.values["lr"], verdict)
        if outcome.fault:
            for buffer, before in zip(self._running, running, strict=True):
                buffer.copy_(before)
        outcome.values = {name: value if math.isfinite(value) else None for name, value in outcome.values.items()}
        return outcome

    def _locate(self, local_loss: float) -> str:
        losses = self._ranks.allgather(local_loss)
        if bad := [str(rank) for rank, loss in enumerate(losses) if not math.isfinite(loss)]:
            return f"the loss on rank {', '.join(bad)}"
        names = [name for name, p in self._parameters.items() if p.grad is not None and not p.grad.isfinite().all()]
        return f"the gradient of {names[-1]}" if names else "the gradient"
