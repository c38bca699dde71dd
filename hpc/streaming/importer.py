"""The RealPDE organisers' FNO checkpoints, as a recipe and weights of ours."""

import re
from pathlib import Path
from typing import Any

import torch

from datastore import InputError, Store
from datastore.convert.readers.snapshots import load_torch
from hpc.engine.metadata import DataDescription
from hpc.engine.method import Imported
from hpc.streaming.data import OFFICIAL_SIGMA
from hpc.streaming.harness import ORGANISERS

#: The organisers' names for tensors, and ours.
_RENAMED = {
    r"convs\.(\d+)\.": r"layers.\1.pointwise.",
    r"bns\.(\d+)\.": r"layers.\1.norm.",
    r"(fc2|fc_mean)\.": "heads.0.",
    r"fc_fluct\.": "heads.1.",
}


def _state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The state dict of any of their forms of checkpoint, with complex spectral weights."""
    state = next(
        (checkpoint[key] for key in ("model_state_dict", "state_dict", "state_fp16") if key in checkpoint), checkpoint
    )
    pairs = set(checkpoint.get("complex_keys", ()))
    state = {key: torch.view_as_complex(t.float().contiguous()) if key in pairs else t for key, t in state.items()}
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}


def _statistics(path: Path) -> torch.Tensor:
    """`mean_std_real.pt` is the tuple (mean_in, mean_target, std_in, std_target)."""
    try:
        mean, target_mean, std, target_std = (torch.as_tensor(x).float().flatten()[:2] for x in load_torch(path))
        return torch.stack([mean, std.where(std > 0, 1), target_mean, target_std.where(target_std > 0, 1)])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} must hold (mean_in, mean_target, std_in, std_target): {error}") from error


def read(checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
    """None if the checkpoint is not such an FNO. Its sizes are taken from its tensors."""
    state = _state(checkpoint) if isinstance(checkpoint, dict) else {}
    if "spectral_convs.0.weights1" not in state:
        return None
    weights, layers = {}, sum(key.endswith(".weights1") for key in state)
    try:
        for layer in range(layers):
            # The corners of (time, row) come in the order (+,+), (-,+), (+,-), (-,-).
            a, b, c, d = (state.pop(f"spectral_convs.{layer}.weights{corner}") for corner in (1, 2, 3, 4))
            whole = torch.view_as_real(torch.cat([torch.cat([a, b], 2), torch.cat([c, d], 2)], 3))
            weights[f"net.layers.{layer}.spectral"] = whole.permute(2, 3, 4, 0, 5, 1).float()
        network = {
            "kind": "fno",
            "width": len(a),
            "modes": list(a.shape[2:]),
            "layers": layers,
            "hidden": len(state["fc1.weight"]),
        }
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"the checkpoint's FNO is incomplete, or its spectral weights are not complex: {error}"
        ) from error
    if "fc_mean.weight" in state:
        state = {key: tensor for key, tensor in state.items() if not key.startswith("fc2.")}  # unused beside two heads
    for key, tensor in state.items():
        for pattern, ours in _RENAMED.items():
            key = re.sub(f"^{pattern}", ours, key)
        weights[f"net.{key}"] = tensor.flatten(1) if key.endswith("pointwise.weight") else tensor
    weights["statistics"] = _statistics(stats) if stats else torch.tensor(ORGANISERS)
    network["heads"] = 2 if "fc_fluct.weight" in state else 1
    sections = {
        "model": network,
        "data": {"stride": 1 if store and store.space == (32, 64) else 2, "grid": [32, 64]},
        "evaluate": {"adapter": "e033", "sigma": OFFICIAL_SIGMA},
    }
    data = DataDescription.of(store) if store else DataDescription(kind="runs", channels=[])
    data = data.model_copy(update={"channels": ["u", "v"], "roles": ["vector", "vector"], "by_name": True})
    source = f"the statistics in {stats}" if stats else "the organisers’ statistics"
    return Imported(sections, data, weights, notes=[f"An FNO of {network}, with {source}."])
