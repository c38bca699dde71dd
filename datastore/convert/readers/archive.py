"""Unpacks tar archives beside the store being written; HDF5 needs to seek, and gzip cannot."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from datastore.common.atomic_io import replacing
from datastore.common.errors import InputError
from datastore.convert.readers.file import File


def claims(file: File) -> bool:
    compressed = file.head.startswith(b"\x1f\x8b") and tarfile.is_tarfile(file.path)
    return compressed or file.head[257:262] == b"ustar" or file.name.lower().endswith((".tar.gz", ".tgz"))


def unpack(path: Path, folder: Path) -> Path:
    """Writes the archive's plain files under `folder`, unless that is already done. Links are never created."""
    if folder.exists():
        return folder
    try:
        with replacing(folder) as scratch, tarfile.open(path) as archive:
            scratch.mkdir()
            for member in archive:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts:
                    raise InputError(f"{path}: the member {member.name!r} points outside the archive")
                if member.issym() or member.islnk():
                    raise InputError(f"{path}: the member {member.name!r} is a link; unpack the archive yourself")
                if member.size > shutil.disk_usage(scratch).free:
                    raise InputError(f"{path}: {member.name} claims {member.size:,} bytes, more than the disk has free")
                if member.isfile() and (content := archive.extractfile(member)):
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    with (scratch / name).open("wb") as target:
                        shutil.copyfileobj(content, target, 1 << 20)
            while archive.fileobj.read(1 << 20):  # gzip checks its CRC only at the very end
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    return folder
