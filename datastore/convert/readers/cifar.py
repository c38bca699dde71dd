"""CIFAR-10's batches, as Python pickles or in the binary form."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers.file import File
from datastore.convert.readers.images import image_layout
from datastore.convert.selection import Options
from datastore.convert.source import ArraySource, Source

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_NAME = re.compile(r"(?:data_batch_(\d+)|test_batch)(\.bin)?", re.IGNORECASE)
_PIXELS = 3 * 32 * 32
_ARRAY_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),  # how Python 3 spells an array's bytes in protocol 2
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        # A batch names ndarray only as an argument. Calling it could lay objects over raw bytes.
        if name == "ndarray":
            return None
        return (lambda *_: np.empty(0, np.uint8)) if name == "_reconstruct" else super().find_class(module, name)


def claims(file: File) -> bool:
    return bool(_NAME.fullmatch(file.name))


def _batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """(pixels, labels)."""
    with path.open("rb") as file:
        pickled = file.read(1) in (b"\x80", b"(", b"c")  # a binary batch starts with a label, 0 to 9
        file.seek(0)
        if not pickled:
            if path.stat().st_size % (_PIXELS + 1) or not path.stat().st_size:
                raise InputError(f"{path} is truncated: it does not hold a whole number of 3,073-byte images")
            records = np.fromfile(file, np.uint8).reshape(-1, _PIXELS + 1)
            return records[:, 1:], records[:, 0]
        try:
            content = _ArrayUnpickler(file, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
            pixels, labels = np.asarray(batch["data"]), np.asarray(batch["labels"], np.int64)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path} is not a plain CIFAR-10 batch: {type(error).__name__}: {error}") from error
    if pixels.dtype != np.uint8 or labels.ndim != 1 or pixels.shape != (len(labels), _PIXELS):
        raise InputError(f"{path} holds {pixels.dtype} of shape {pixels.shape} and {labels.size} labels")
    return pixels, labels


def scan(found: list[File], options: Options) -> Source:
    files = [file.path for file in found]
    numbered: dict[float, Path] = {}
    for path in files:
        match = _NAME.fullmatch(path.name)
        number = int(match[1]) if match and match[1] else np.inf
        if numbered.setdefault(number, path) != path:
            raise InputError(f"{numbered[number]} and {path} are the same batch. Name one folder.")
    training = sorted(number for number in numbered if number != np.inf)
    for expected, number in enumerate(training, int(min(training, default=1))):
        if number != expected:
            raise InputError(f"data_batch_{expected} is missing beside {numbered[number]}")
    batches = {number: _batch(numbered[number]) for number in sorted(numbered)}
    for number, (_, labels) in batches.items():
        if not np.isin(labels, range(10)).all():
            raise InputError(f"{numbered[number]} has labels outside 0 to 9, so it is not CIFAR-10")
    pixels, labels = (np.concatenate(part) for part in zip(*batches.values(), strict=True))
    train = sum(len(batches[number][1]) for number in training)
    layout = image_layout("cifar10", (32, 32), labels, CLASSES, {"train": train, "test": len(labels) - train})
    if len(training) != 5:
        layout.notes.append(f"Found {len(training)} of CIFAR-10's 5 training batches.")
    return ArraySource(layout, pixels.reshape(-1, 3, 32, 32))
