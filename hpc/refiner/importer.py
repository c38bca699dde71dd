"""The FlowRefiner authors' checkpoints, as a recipe and weights of ours."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datastore import InputError, Store
from datastore.common.atomic_io import read_json
from datastore.convert.readers.snapshots import load_torch
from hpc.engine.metadata import DataDescription
from hpc.engine.method import Imported

_CHANNELS = ["u", "v", "w", "p"]
_NOISES = ("white", "kolmogorov", "divfree_white", "divfree_kolmogorov")


def _rename(key: str) -> str:
    key = re.sub(r"^downsamples\.(\d+)\.conv", r"downsamples.\1", key.removeprefix("module.").removeprefix("model."))
    key = re.sub(r"^middle\.res(\d)", lambda match: f"middle.{int(match[1]) - 1}", key)
    return "net." + re.sub(r"^upsamples\.(\d+)\.conv", lambda match: f"upsamples.{int(match[1]) - 1}", key)


def _statistics(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Their statistics file, as JSON, .npz or a torch file."""
    try:
        found = (
            read_json(path)
            if path.suffix.lower() == ".json"
            else np.load(path)
            if path.suffix.lower() == ".npz"
            else load_torch(path)
        )
        names = [str(name) for name in found["channels" if "channels" in found else "indicators"]]
        mean, std = (
            np.asarray(found[key], np.float32).ravel()[[names.index(c) for c in _CHANNELS]] for key in ("mean", "std")
        )
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{path} must hold mean, std, and channels or indicators that name u, v, w, p ({error})"
        ) from error
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise InputError(f"{path}: each mean must be finite and each std positive")
    return mean, std


def read(checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
    """None if the checkpoint is not FlowRefiner's."""
    state = checkpoint.get("model_state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not any(key.endswith("image_proj.weight") for key in state):
        return None
    if store is None and stats is None:
        raise InputError("FlowRefiner's checkpoints hold no normalisation. Pass --stats FILE or --store STORE.")
    if store and (store.kind != "cubes" or store.channels != _CHANNELS):
        raise InputError(f"FlowRefiner takes cubes of u, v, w, p; {store.path} has {store.kind} of {store.channels}")
    weights = {_rename(key): tensor.float() for key, tensor in state.items()}
    config = checkpoint.get("config") or {}
    if (noise := config.get("NOISE_TYPE") or "white") not in _NOISES:
        raise InputError(f"NOISE_TYPE {noise!r} cannot be imported; these can: {', '.join(_NOISES)}")
    if "REFINER_STEPS" not in config or "SIGMA_SCHEDULE" not in config or "net.final_conv.weight" not in weights:
        raise InputError("the checkpoint lacks final_conv, or REFINER_STEPS and SIGMA_SCHEDULE in its config")
    width, inputs = weights["net.image_proj.weight"].shape[:2]
    outputs = len(weights["net.final_conv.weight"])
    levels = [key for key in weights if re.fullmatch(r"net\.down_blocks\.\d+\.0\.conv1\.weight", key)]
    network = {
        "width": width,
        "multipliers": [len(weights[key]) // width for key in sorted(levels)],
        "blocks": sum(bool(re.fullmatch(r"net\.down_blocks\.0\.\d+\.conv1\.weight", key)) for key in weights),
        "history": (inputs - outputs) // len(_CHANNELS),
        "horizon": outputs // len(_CHANNELS),
    }
    refine = {
        "levels": config["REFINER_STEPS"],
        "schedule": config["SIGMA_SCHEDULE"],
        "substeps": config.get("ODE_STEPS") or 10,
        "sigma_max": config.get("SIGMA_MAX") or 0.01,
        "sigma_min": config.get("SIGMA_MIN") or 0.001,
        "min_noise": None if config["SIGMA_SCHEDULE"] == "ddpm_large" else config.get("MIN_NOISE_STD"),
        "noise": "power" if noise.endswith("kolmogorov") else "white",
        "divergence_free": noise.startswith("divfree"),
    }
    mean, std = _statistics(stats) if stats else store.statistics()  # type: ignore[union-attr]
    weights |= {name: torch.from_numpy(values).view(-1, 1, 1, 1) for name, values in (("mean", mean), ("std", std))}
    unknown = DataDescription(kind="cubes", channels=_CHANNELS, periodic=[False] * 3, space=[128] * 3)
    data = DataDescription.of(store) if store else unknown
    note = f"K = {refine['levels']} ({refine['schedule']}), N = {refine['substeps']} Euler steps per level."
    return Imported({"model": network, "refine": refine}, data, weights, fitted={"file_axes": True}, notes=[note])
