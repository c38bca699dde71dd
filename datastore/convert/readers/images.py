"""Folders of pictures: {train,val,test}/<class>/*.png or .jpg."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from datastore.common.errors import InputError
from datastore.convert.readers.file import File
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source
from datastore.format.splits import NAMES


def image_layout(
    form: str, size: tuple[int, int], labels: np.ndarray, classes: list[str], counts: dict[str, int]
) -> Layout:
    """RGB images that come split by split, `counts` of each."""
    edges = np.cumsum([0, *(counts.get(name, 0) for name in NAMES)]).tolist()
    splits = {name: [range(edges[i], edges[i + 1])] for i, name in enumerate(NAMES)}
    label = labels.astype(np.int32)
    return Layout(form, "images", len(labels), list("rgb"), size, "uint8", label=label, classes=classes, splits=splits)


@lru_cache(maxsize=4096)
def _names(folder: str) -> tuple[str, str]:
    return Path(folder).parent.name.lower(), Path(folder).name


def _place(path: Path) -> tuple[str, str]:
    """The split and the class that a file's folders name."""
    return _names(os.path.dirname(os.path.join(os.getcwd(), path)))


def claims(file: File) -> bool:
    if _place(file.path)[0] not in NAMES:
        return False
    return file.suffix in (".png", ".jpg", ".jpeg") or file.head.startswith((b"\x89PNG", b"\xff\xd8\xff"))


def _natural(text: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


@contextmanager
def _picture(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as picture:
            if picture.mode.startswith(("I", "F")):
                raise InputError(f"{path} has more than 8 bits per channel")
            yield picture
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture: {error}") from error


class Pictures(Source):
    def __init__(self, files: list[Path], options: Options) -> None:
        places = {path: _place(path) for path in files}
        self.files = sorted(files, key=lambda p: (NAMES.index(places[p][0]), _natural(p.stem), places[p][1]))
        classes = sorted({name for _, name in places.values()}, key=_natural)
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[places[path][1]] for path in self.files])
        counts = Counter(split for split, _ in places.values())
        with _picture(self.files[0]) as picture:
            self.layout = image_layout("image-folders", picture.size[::-1], labels, classes, counts)

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        for frame, target in zip(frames, out, strict=True):
            with _picture(self.files[frame]) as picture:
                if picture.size[::-1] != self.layout.space:
                    raise InputError(f"{self.files[frame]} is {picture.size} pixels, unlike {self.files[0]}")
                target[...] = np.asarray(picture.convert("RGB"))[region].transpose(2, 0, 1)[list(channels)]


scan = Pictures
