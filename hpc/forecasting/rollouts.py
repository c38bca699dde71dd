"""Scores one held-out run, round by round, beside persistence, the bare prior and the truth itself."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from hpc.engine.evaluator import Sums
from hpc.forecasting import scores
from hpc.forecasting.model import Forecaster, member_generator
from hpc.forecasting.series import Series


def score_run(model: Forecaster, series: Series, scored: range, picture_step: int | None) -> list[Sums]:
    """For each round of the `scored` frames, the scores of each forecast. It holds one round at a time.

    With `picture_step`, a plane of each frame comes too, at every so many points. The "model" of an ensemble is the
    mean of its members, and the first "member" is scored and pictured too.
    """
    target = scored.start
    history = model.tensor(series.read(target - model.history, model.history))
    conditions = model.tensor(series.conditions(model.fitted.inputs, series.store.trajectory_of(target)))
    settings, start = model.recipe.evaluate, [target - model.history]
    randoms = [member_generator(settings.seed, "evaluation", start, member) for member in range(settings.members)]
    rollouts = [model.rollout(history[None], conditions[None], random) for random in randoms]
    last, priors, alone = model.persistence(history), model.priors(1, series.grid), model.standardise(history)[None]
    found = []
    for first in scored[:: model.horizon]:
        truth = model.tensor(series.read(first, model.horizon))
        members = [next(rollout)[0] for rollout in rollouts]
        entries = {"model": members[0], "persistence": last.expand_as(truth)}
        if len(members) > 1:
            entries |= {"model": torch.stack(members).mean(0), "member": members[0]}
        if (name := model.fitted.prior_name) and (coming := model.prior_forecasts(alone, priors)) is not None:
            entries[name], alone = model.physical(coming[0]), model.fed_back(alone, coming)
        record = {"truth": _flow(truth, truth, series)}
        for name, frames in entries.items():
            record[name] = _errors(frames, truth, series, model.std) | _flow(frames, truth, series)
        if len(members) > 1:
            record["model"] |= scores.ensemble_scores(members, truth)
        if picture_step:
            shown = {"truth": truth, "model": members[0].where(~truth.isnan(), truth)}
            record["slices"] = {name: _planes(frames, picture_step) for name, frames in shown.items()}
        found.append(record)
    return found


def _has_spectra(series: Series) -> bool:
    return bool(series.grid.spectrum_axes()) and not series.masked


def _spectrum(frame: Tensor, series: Series) -> list[list[float]]:
    """[k, E(k)] of a frame's velocity. Without one it is the first channel's, as the channels' units may differ."""
    return series.grid.spectrum(frame[series.velocity or [0]]).tolist()


def _errors(frames: Tensor, truth: Tensor, series: Series, std: Tensor) -> Sums:
    found = {name: values.tolist() for name, values in asdict(scores.Errors.of(frames, truth, std)).items()}
    found["ssim"] = scores.mean_ssim(frames, truth, series.grid.periodic, series.masked)
    if _has_spectra(series):
        found["error_spectrum"] = _spectrum(frames[-1] - truth[-1], series)
    return found


def _flow(frames: Tensor, truth: Tensor, series: Series) -> Sums:
    found: Sums = {}
    if velocity := series.velocity:
        found |= scores.flow_scores(frames[:, velocity], truth[:, velocity], series.grid, series.masked)
    if _has_spectra(series):
        found["spectrum"] = _spectrum(frames[-1], series)
    return found


def _planes(frames: Tensor, step: int) -> list[list[list[float]]]:
    """The first channel of each frame, on the middle z plane if there is a z, thinned and rounded for a picture."""
    planes = frames[:, 0, frames.shape[2] // 2] if frames.ndim == 5 else frames[:, 0]
    values = planes[:, ::step, ::step].cpu().double().numpy()
    finite = values[np.isfinite(values)]
    spread = np.ptp(finite) if finite.size else 0
    return (values.round(4 - int(np.log10(spread))) if spread else values).tolist()
