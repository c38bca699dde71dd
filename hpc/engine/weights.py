"""Named tensors in safetensors files, and strict loading of them into a model."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from datastore import InputError
from hpc.engine.run import read_card
from hpc.engine.task import Weights


def _digest(tensors: Weights) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_weights(path: Path, tensors: Weights, card: dict[str, Any]) -> None:
    """The file describes and checks itself, so it can be copied out of its run."""
    # numpy reorders on one thread. torch would start a second team of threads, to fight those of the training step.
    tensors = {name: torch.from_numpy(np.asarray(t.numpy(), order="C")) for name, t in tensors.items()}
    try:
        save_file(tensors, path, {"eddyline": json.dumps(card | {"digest": _digest(tensors)})})
    except SafetensorError as error:
        raise OSError(f"cannot write a checkpoint in {path.parent.parent}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which would shut out colleagues


def read_weights(path: Path) -> Weights:
    expected = read_card(path)["digest"]
    tensors = load_file(path)
    if _digest(tensors) != expected:
        raise InputError(f"{path} is damaged: its tensors do not match their checksum")
    return tensors


def load_strictly(model: nn.Module, weights: Weights, origin: str | Path) -> None:
    """Copies every tensor, or raises InputError naming whatever is left unmatched on either side."""
    own = model.state_dict()
    problems = [f"{name} is missing" for name in own if name not in weights]
    problems += [f"{name} has no place" for name in weights if name not in own]
    problems += [
        f"{name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in own.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise InputError(f"{origin} does not fit this model: {'; '.join(problems[:4])}{more}")
    model.load_state_dict(weights)
