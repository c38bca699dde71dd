"""Pictures: in one folder or in one for each class, with or without train, val and test above those."""

import io
import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from datastore.common.errors import InputError
from datastore.convert.readers import naming
from datastore.convert.readers.file import File
from datastore.convert.selection import Options
from datastore.convert.source import Layout, Region, Source
from datastore.format.splits import NAMES

if TYPE_CHECKING:
    from PIL import Image

SUFFIXES = frozenset((".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"))
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
_PNG = b"\x89PNG"
#: Where a PNG's header has the bits per sample. Pillow keeps only the upper 8 of a colour picture's 16.
_PNG_DEPTH = 24
_TIFF_DEPTH_TAG = 258
#: From a PNG's header: width, height and five bytes for the pixels' form; then the next chunk's length and kind.
_BARE_PNG = struct.Struct(">16xII5s4xI4s")
#: 8 bits, RGB, not interlaced.
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])
#: The bytes of the last checksum and of the closing chunk.
_PNG_ENDING = 16
_SMALL_PIXELS = 256 * 256


def image_layout(
    form: str, size: tuple[int, int], labels: np.ndarray, classes: list[str], counts: dict[str, int]
) -> Layout:
    """RGB images that come split by split, `counts` of each."""
    edges = np.cumsum([0, *(counts.get(name, 0) for name in NAMES)]).tolist()
    splits = {name: [range(edges[i], edges[i + 1])] for i, name in enumerate(NAMES)}
    label = labels.astype(np.int32)
    return Layout(form, "images", len(labels), list("rgb"), size, "uint8", label=label, classes=classes, splits=splits)


def _place(folder: Path) -> tuple[str | None, str]:
    """The split and the class that a folder names."""
    above, name = folder.absolute().parent.name, folder.absolute().name
    if split := naming.SPLIT_WORDS.get(above.lower()):
        return split, name
    split = naming.SPLIT_WORDS.get(name.lower())
    return split, above if split else name


def in_split_folders(files: Sequence[File]) -> list[File]:
    """Those that lie in SPLIT/CLASS/, which shows a picture to be data and no figure."""
    folders = {file.parent for file in files}
    fitting = {folder for folder in folders if Path(folder).absolute().parent.name.lower() in naming.SPLIT_WORDS}
    return [file for file in files if file.parent in fitting]


def claims(file: File) -> bool:
    return file.suffix in SUFFIXES or file.head.startswith((_PNG, b"\xff\xd8\xff"))


def _as_shown(path: str, content: bytes) -> "Image.Image":
    """The picture in RGB as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    bits = content[_PNG_DEPTH] if picture.format == "PNG" else 8
    if picture.format == "TIFF":
        bits = np.max(picture.getexif().get(_TIFF_DEPTH_TAG, 8))
    if bits > 8 or picture.mode.startswith(("I", "F")):
        raise InputError(f"{path} has more than 8 bits per channel. Save such values as arrays, in .npy or HDF5 files.")
    if picture.format != "MPO" and getattr(picture, "is_animated", False):  # a camera's MPO adds only previews
        raise InputError(f"{path} holds several pictures. Save each in a file of its own.")
    picture.load()
    if picture.info:
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _bare_png(content: bytes) -> tuple[tuple[int, int], bytes] | None:
    """The size and the compressed pixels of an 8-bit RGB PNG that holds nothing else, as in most data sets."""
    if len(content) < _BARE_PNG.size or not content.startswith(_PNG):
        return None
    width, height, form, length, kind = _BARE_PNG.unpack_from(content)
    bare = form == _PLAIN_RGB and kind == b"IDAT" and len(content) == _BARE_PNG.size + length + _PNG_ENDING
    if not bare or not 0 < width * height <= _SMALL_PIXELS:
        return None
    pixels = content[_BARE_PNG.size : -_PNG_ENDING]
    if zlib.crc32(pixels, zlib.crc32(kind)).to_bytes(4) != content[-_PNG_ENDING:][:4]:
        raise ValueError("its checksum is wrong")
    return (width, height), pixels


def _picture(path: str) -> "Image.Image":
    from PIL import Image

    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read()
        # On a small picture, Pillow spends more time on the metadata that it might have than on its pixels.
        if bare := _bare_png(content):
            return Image.frombytes("RGB", *bare, "zip", "RGB")
        return _as_shown(path, content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a readable picture: {error}") from error


class Pictures(Source):
    """RGB pictures of one size, in order of split and of name."""

    def __init__(self, files: list[File], options: Options) -> None:
        places = {folder: _place(Path(folder)) for folder in {file.parent for file in files}}
        ranks = {folder: naming.split_rank(split) for folder, (split, _) in places.items()}
        files = sorted(files, key=lambda file: (ranks[file.parent], naming.natural(file.stem), places[file.parent][1]))
        self.files = [file.location for file in files]
        classes = sorted({name for _, name in places.values()}, key=naming.natural)
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[places[file.parent][1]] for file in files])
        counts = Counter(places[file.parent][0] or "train" for file in files)
        self.layout = image_layout("image-folders", _picture(self.files[0]).size[::-1], labels, classes, counts)
        if not any(split for split, _ in places.values()):
            self.layout.splits = None

    def read(self, frames: np.ndarray, channels: Sequence[int], region: Region, out: np.ndarray) -> None:
        height, width = self.layout.space
        pixels = bytearray()
        for frame in frames.tolist():
            picture = _picture(self.files[frame])
            if picture.size != (width, height):
                raise InputError(
                    f"{self.files[frame]} is {picture.width}×{picture.height} pixels, but {self.files[0]} is "
                    f"{width}×{height}. Bring the pictures to one size first."
                )
            pixels += picture.tobytes()
        values = np.frombuffer(pixels, np.uint8).reshape(len(frames), height, width, 3)
        for column, channel in enumerate(channels):
            out[:, column] = values[:, region[0], region[1], channel]

    def where(self, frame: int, channel: int) -> str:
        return self.files[frame]


scan = Pictures
