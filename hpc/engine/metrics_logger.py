"""Where rank 0 reports: metrics.jsonl, validation.jsonl, TensorBoard, wandb and the progress bar."""

import json
import math
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from datastore.common.atomic_io import value_digest
from datastore.common.locking import check_locks
from datastore.common.progress import Progress
from hpc.engine.request import Request
from hpc.engine.run import Run

#: Dashboards get at most one point in this time; writing one costs as much as a small model's whole step.
_DASHBOARD_SECONDS = 0.5


@dataclass
class StepResult:
    """What one training step found. It is the same on every rank."""

    #: Means over the global batch: "loss", and whatever else the task logs.
    terms: dict[str, float]
    #: Before clipping.
    grad_norm: float
    lr: float
    #: Whether any rank wants to stop, or to save.
    stop: bool
    save: bool
    #: Where values were not finite, if the update was dropped.
    fault: str | None = None


def _finite(values: dict[str, float]) -> dict[str, Any]:
    """JSON has no NaN, so a value that is not finite is recorded as null."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on its device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MetricsLogger:
    """Records steps and validations, on rank 0 alone."""

    def __init__(
        self, request: Request, first_step: int, flops: float, device: torch.device, progress: Progress
    ) -> None:
        """`flops` is the arithmetic of one sample."""
        run, recipe = request.run, request.recipe
        self._request, self._flops, self._device, self._progress = request, flops, device, progress
        self._metrics = run.metrics.open("a", buffering=1)
        self._board = SummaryWriter(str(run.tensorboard), purge_step=first_step + 1, flush_secs=30)
        self._shown = self._lock_checked = 0.0
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        self._wandb: Any = None
        if recipe.engine.wandb:
            import wandb

            identity = value_digest([str(run.path.resolve()), Run(run.path).record.definition, recipe.seed])
            settings: dict[str, Any] = {"name": run.path.name, "dir": run.path, "id": identity, "resume": "allow"}
            self._wandb = wandb.init(project=recipe.engine.wandb, config=recipe.model_dump(), **settings)
            self._wandb.define_metric("*", step_metric="step")

    def step(self, step: int, result: StepResult, seconds: float, waited: float) -> None:
        """Takes a step that lasted `seconds`, of which it `waited` some for data."""
        train, total = self._request.recipe.train, self._request.total
        self._steps, self._seconds, self._waited = self._steps + 1, self._seconds + seconds, self._waited + waited
        if step % train.log_every and step < total and not result.fault:
            return
        rate, eta = self._steps * train.batch / self._seconds, self._progress.eta(step, total)
        values = _finite(result.terms | {"lr": result.lr, "grad_norm": result.grad_norm})
        if result.fault:
            values["skipped"] = result.fault
        values |= {
            "samples_per_s": round(rate, 3),
            "data_wait": round(self._waited / self._seconds, 4),
            "flops_per_s": round(rate * self._flops),
            "peak_memory_gb": round(peak_memory(self._device) / 2**30, 3),
        }
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        self._check_lock()
        self._metrics.write(json.dumps({"step": step, **values, "eta_s": eta and round(eta)}) + "\n")
        if time.monotonic() > self._shown + _DASHBOARD_SECONDS or step == total:
            self._shown = time.monotonic()
            self._dashboards("train", step, values)
            loss = "non-finite" if values["loss"] is None else f"{values['loss']:.4g}"
            speed = f"{rate:.4g} samples/s  {rate * self._flops / 1e12:.3g} TFLOP/s"
            usage = f"data wait {values['data_wait']:.0%}  peak {values['peak_memory_gb']:.1f} GiB"
            self._progress.update(step, total, f"loss {loss}  {speed}  {usage}")

    def validation(self, step: int, seconds: float, means: dict[str, float]) -> None:
        """Takes the scores of a step, by when training had lasted `seconds`."""
        scores = _finite(means)
        self._check_lock()
        with self._request.run.validation.open("a") as file:
            file.write(json.dumps({"step": step, "seconds": round(seconds, 3), **scores}) + "\n")
        self._dashboards("validation", step, scores)
        listed = "  ".join(f"{name} {'non-finite' if v is None else format(v, '.4g')}" for name, v in scores.items())
        self._progress.say(f"validation at step {step}: {listed}")

    def _check_lock(self) -> None:
        """Another process can have taken the run over only after a long silence, so once a second is often enough."""
        if time.monotonic() > self._lock_checked + 1:
            check_locks(self._request.run.metrics)
            self._lock_checked = time.monotonic()

    def _dashboards(self, group: str, step: int, values: dict[str, Any]) -> None:
        numbers = {f"{group}/{name}": value for name, value in values.items() if isinstance(value, int | float)}
        for name, value in numbers.items():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log({"step": step, **numbers})

    def close(self) -> None:
        """Writes out what is buffered."""
        self._metrics.close()
        self._board.close()
        if self._wandb:
            self._wandb.finish()
