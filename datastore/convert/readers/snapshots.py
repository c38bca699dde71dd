"""VTV-FM's .pt files: PDE snapshots with their time derivatives."""

import itertools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datastore.common.errors import InputError
from datastore.convert import geometry
from datastore.convert.readers import naming
from datastore.convert.readers.file import File
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source

_KEYS = ("snapshot", "terminal_tangent_phys")
#: The number of snapshots whose boundaries are measured.
_MEASURED = 64


def claims(file: File) -> bool:
    return file.suffix in (".pt", ".pth") or (file.head.startswith(b"PK") and b"data.pkl" in file.head)


def load_torch(path: Path) -> Any:
    """The tensors and plain values in a torch file. One that would run code is refused."""
    import torch

    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise nearly anything
        lines = str(error).splitlines() or [type(error).__name__]
        reason = next((line for line in lines if "GLOBAL" in line), lines[0]).split(". ")[0].strip()
        raise InputError(f"{path} is damaged, or holds code as well as tensors ({reason})") from error


def _tensors(path: Path) -> list[Any]:
    content = load_torch(path)
    tensors = [content.get(key) if isinstance(content, dict) else None for key in _KEYS]
    for key, tensor in zip(_KEYS, tensors, strict=True):
        if tensor is None or not hasattr(tensor, "is_floating_point") or not tensor.is_floating_point():
            raise InputError(f"{path} has no floating-point tensor named {key}")
        if tensor.shape[1:-2] not in ((), (1,)) or tensor.ndim < 3 or not 0 < tensor.nbytes <= path.stat().st_size:
            raise InputError(
                f"{path}: {key} claims the shape {tuple(tensor.shape)}, not a stored (N, H, W) or (N, 1, H, W)"
            )
    flat = [tensor.detach().flatten(0, -3) for tensor in tensors if tensor is not None]
    if flat[0].shape != flat[1].shape:
        raise InputError(f"{path}: {_KEYS[0]} and {_KEYS[1]} differ in shape")
    return flat


class Snapshots(Source):
    """Each file's snapshots in turn. Files named as splits, such as train.pt and test.pt, stay those splits."""

    def __init__(self, claimed: list[File], options: Options) -> None:
        files = [file.path for file in claimed]
        splits = dict(zip(files, naming.own_splits(files) or [], strict=False))
        self.files = files = sorted(files, key=lambda path: naming.split_rank(splits.get(path)))
        shapes = [tuple(_tensors(path)[0].shape) for path in files]
        for path, shape in zip(files, shapes, strict=True):
            if shape[1:] != shapes[0][1:]:
                raise InputError(f"{path} has snapshots of {shape[1:]}, but {files[0]} has {shapes[0][1:]}")
        self.edges = np.cumsum([0, *(shape[0] for shape in shapes)])
        self.layout = Layout(
            "vtvfm-snapshots", "snapshots", int(self.edges[-1]), ["snapshot", "tangent"], shapes[0][1:]
        )
        if splits:
            spans = list(itertools.starmap(range, itertools.pairwise(self.edges.tolist())))
            self.layout.splits = naming.as_splits([splits[path] for path in files], spans)
        if not options.periodic:
            samples = _tensors(files[0])[0][:_MEASURED, None].float().numpy()
            space = self.layout.space
            found = geometry.measure_boundaries(lambda region: samples[(..., *region)], space, is_velocity=False)
            self.layout.periods = [boundary.period for boundary in found]
            self.layout.notes.append(geometry.describe_boundaries("yx", found, space))

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        for path, low, high in zip(self.files, self.edges, self.edges[1:], strict=False):
            rows = (low <= frames) & (frames < high)
            if rows.any():
                tensors = _tensors(path)
                for index, channel in enumerate(channels):
                    out[rows, index] = tensors[channel][(..., *region)][frames[rows] - low].float().numpy()


scan = Snapshots
