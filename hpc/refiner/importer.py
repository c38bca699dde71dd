"""The FlowRefiner authors' checkpoints, as a recipe and weights of ours."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datastore import InputError, Store
from datastore.common.atomic_io import read_json
from datastore.convert.readers.snapshots import load_torch
from datastore.format.metadata import channel_by_name
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import Imported
from hpc.engine.task import Weights
from hpc.forecasting.fitted import Fitted, Inputs, even_axes

_CHANNELS = ["u", "v", "w", "p"]
_NOISES = ("white", "kolmogorov", "divfree_white", "divfree_kolmogorov")
#: The frames before the first target in each of the authors' windows, however few of them the network is shown.
_LEAD_IN = 5
#: What is known of the training data where no store is given.
_UNKNOWN_DATA = DataDescription(kind="cubes", channels=_CHANNELS, periodic=[False] * 3, space=[128] * 3)


def read(checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
    """None if the checkpoint is not FlowRefiner's. The normalisation comes from `stats`, or else from `store`."""
    state = checkpoint.get("model_state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not any(key.endswith("image_proj.weight") for key in state):
        return None
    if store is not None and (store.kind != "cubes" or store.channels != _CHANNELS):
        raise InputError(f"FlowRefiner takes cubes of u, v, w, p; {store.path} has {store.kind} of {store.channels}")
    if stats is not None:
        mean, std = _statistics(stats)
    elif store is not None:
        mean, std = store.statistics()
    else:
        raise InputError("FlowRefiner's checkpoints hold no normalisation. Pass --stats FILE or --store STORE.")
    config, weights = checkpoint.get("config") or {}, _renamed(state)
    if "REFINER_STEPS" not in config or "SIGMA_SCHEDULE" not in config or "net.final_conv.weight" not in weights:
        raise InputError("the checkpoint lacks final_conv, or REFINER_STEPS and SIGMA_SCHEDULE in its config")
    refine, layers = _refinement(config), config.get("TOTAL_Z_LAYERS")
    sections = {"model": _network(weights), "refine": refine, "data": {"layers": layers, "lead_in": _LEAD_IN}}
    weights |= {name: torch.from_numpy(values).view(-1, 1, 1, 1) for name, values in (("mean", mean), ("std", std))}
    shadow = checkpoint.get("ema_shadow")
    data = _UNKNOWN_DATA if store is None else DataDescription.of(store)
    channels = [channel_by_name(name, "cubes") for name in _CHANNELS]
    fitted = Fitted(channels=channels, axes=even_axes(data), padding=[False] * 3, inputs=Inputs(file_axes=True))
    notes = [f"K = {refine['levels']} ({refine['schedule']}), N = {refine['substeps']} Euler steps per level."]
    if layers:
        notes.append(f"Of a store, it takes the first {layers} layers along its files' first axis (TOTAL_Z_LAYERS).")
    ema = weights | _renamed(shadow) if isinstance(shadow, dict) and shadow else None
    return Imported(sections, data, weights, fitted=fitted.model_dump(mode="json"), ema=ema, notes=notes)


def _renamed(state: Weights) -> Weights:
    def rename(key: str) -> str:
        key = key.removeprefix("module.").removeprefix("model.")
        key = re.sub(r"^downsamples\.(\d+)\.conv", r"downsamples.\1", key)
        key = re.sub(r"^middle\.res(\d)", lambda match: f"middle.{int(match[1]) - 1}", key)
        return "net." + re.sub(r"^upsamples\.(\d+)\.conv", lambda match: f"upsamples.{int(match[1]) - 1}", key)

    return {rename(key): tensor.float() for key, tensor in state.items()}


def _network(weights: Weights) -> Json:
    """The recipe's `model` section, from the shapes of the weights."""
    width, inputs = weights["net.image_proj.weight"].shape[:2]
    outputs = len(weights["net.final_conv.weight"])
    levels = [key for key in weights if re.fullmatch(r"net\.down_blocks\.\d+\.0\.conv1\.weight", key)]
    return {
        "width": width,
        "multipliers": [len(weights[key]) // width for key in sorted(levels)],
        "blocks": len([key for key in weights if re.fullmatch(r"net\.down_blocks\.0\.\d+\.conv1\.weight", key)]),
        "history": (inputs - outputs) // len(_CHANNELS),
        "horizon": outputs // len(_CHANNELS),
    }


def _refinement(config: Mapping[str, Any]) -> Json:
    """The recipe's `refine` section, with the defaults of the authors' code."""
    if (noise := config.get("NOISE_TYPE") or "white") not in _NOISES:
        raise InputError(f"NOISE_TYPE {noise!r} cannot be imported; these can: {', '.join(_NOISES)}")
    return {
        "levels": config["REFINER_STEPS"],
        "schedule": config["SIGMA_SCHEDULE"],
        "substeps": config.get("ODE_STEPS") or 10,
        "sigma_max": config.get("SIGMA_MAX") or 0.01,
        "sigma_min": config.get("SIGMA_MIN") or 0.001,
        "min_noise": None if config["SIGMA_SCHEDULE"] == "ddpm_large" else config.get("MIN_NOISE_STD"),
        "noise": "power" if noise.endswith("kolmogorov") else "white",
        "divergence_free": noise.startswith("divfree"),
        "nyquist_as_zero": noise != "white",
    }


def _statistics(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of u, v, w and p in their statistics file: JSON, .npz or a torch file."""
    readers: dict[str, Any] = {".json": read_json, ".npz": np.load}
    try:
        found = readers.get(path.suffix.lower(), load_torch)(path)
        names = [str(name) for name in found["channels" if "channels" in found else "indicators"]]
        order = [names.index(channel) for channel in _CHANNELS]
        mean, std = (np.asarray(found[key], np.float32).ravel()[order] for key in ("mean", "std"))
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"{path} must hold mean, std, and channels or indicators that name u, v, w, p ({error})"
        ) from error
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise InputError(f"{path}: each mean must be finite and each std positive")
    return mean, std
