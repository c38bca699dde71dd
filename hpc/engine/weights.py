"""Named tensors in safetensors files, and strict loading of them into a model."""

from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from datastore import InputError
from hpc.engine.metadata import TRAINED_FRAMES, WeightsMetadata, read_metadata
from hpc.engine.task import Weights

_NAMED_PROBLEMS = 4


def tensors_of(model: nn.Module) -> Weights:
    """The model's parameters and buffers. Some libraries put notes in a state dict too, and those are left out."""
    state = model.state_dict()
    for name, value in state.items():
        if name.endswith("_extra_state") and not isinstance(value, Tensor):
            raise InputError(f"{name} is not a tensor, so it cannot be saved. Keep that state in a buffer.")
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _digest(tensors: Weights) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_weights(
    path: Path, tensors: Weights, metadata: WeightsMetadata, trained_frames: np.ndarray | None = None
) -> None:
    """Writes CPU tensors to a file that describes and checks itself, so that it can be copied out of its run."""
    # numpy reorders on one thread. torch would start a second team of threads, to fight those of the training step.
    tensors = {name: torch.from_numpy(np.asarray(t.numpy(), order="C")) for name, t in tensors.items()}
    header = metadata.model_copy(update={"digest": _digest(tensors)}).model_dump_json()
    if trained_frames is not None:
        tensors[TRAINED_FRAMES] = torch.from_numpy(trained_frames.view(np.int64))
    try:
        save_file(tensors, path, {"eddyline": header})
    except SafetensorError as error:
        raise OSError(f"cannot write a checkpoint in {path.parent.parent}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which would shut out colleagues


def read_weights(path: Path) -> Weights:
    """The model's tensors in a file, checked against their digest."""
    expected = read_metadata(path).digest
    tensors = load_file(path)
    tensors.pop(TRAINED_FRAMES, None)
    if _digest(tensors) != expected:
        raise InputError(f"{path} is damaged: its tensors do not match their checksum")
    return tensors


def load_strictly(model: nn.Module, weights: Weights, origin: str | Path) -> None:
    """Copies every tensor, or raises InputError naming whatever is left unmatched on either side."""
    own = tensors_of(model)
    problems = [f"{name} is missing" for name in own if name not in weights]
    problems += [f"{name} has no place" for name in weights if name not in own]
    problems += [
        f"{name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in own.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - _NAMED_PROBLEMS} more" if len(problems) > _NAMED_PROBLEMS else ""
        raise InputError(f"{origin} does not fit this model: {'; '.join(problems[:_NAMED_PROBLEMS])}{more}")
    model.load_state_dict(weights)
