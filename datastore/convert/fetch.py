"""Downloads public files, with checksums."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pooch

from datastore.common.errors import InputError


class Remote(NamedTuple):
    """A public file."""

    url: str
    #: None where the publisher gives no checksum.
    checksum: str | None

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


REMOTES = {
    "cifar10": [
        Remote("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a")
    ],
    "datasaurus": [
        Remote(
            "https://raw.githubusercontent.com/jumpingrivers/datasauRus/main/inst/extdata/DatasaurusDozen-Long.tsv",
            "sha256:c8c4792c3ed15238ba07dad6ab778adc79d72e3e1324ead4d8c1ae52849780f8",
        )
    ],
    "fid": [
        Remote(
            "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/metrics/inception-2015-12-05.pt", None
        ),
        Remote("https://www.cs.cmu.edu/~clean-fid/stats/cifar10_legacy_tensorflow_train_32.npz", None),
    ],
}


def fetch(remotes: Sequence[Remote], folder: Path, mirror: str | None = None) -> dict[str, str]:
    """Downloads each file that `folder` lacks, from `mirror` if given. Returns {path: SHA-256}."""
    pooch.get_logger().setLevel("WARNING")
    fetched = {}
    for remote in remotes:
        url = f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url
        path = folder / remote.name
        if os.path.lexists(path) and not path.is_file():
            raise InputError(f"{path} exists and is not a file. Move it away.")
        if path.exists() and remote.checksum:  # pooch would replace a file whose checksum differs
            algorithm, expected = remote.checksum.split(":")
            if pooch.file_hash(str(path), algorithm) != expected:
                raise InputError(f"{path} exists, but its checksum is not {remote.checksum}. Move it away.")
        try:
            pooch.retrieve(url, remote.checksum, remote.name, folder, downloader=pooch.HTTPDownloader(timeout=20))
        except OSError as error:
            if error.filename or not type(error).__module__.startswith("requests"):
                raise
            status = getattr(getattr(error, "response", None), "status_code", type(error).__name__)
            raise InputError(
                f"cannot download {url} ({status}). If this node is offline, run the same command on a login node or "
                f"your own computer, and copy {remote.name} into {folder}."
            ) from error
        except ValueError as error:
            raise InputError(f"{url} does not have the checksum {remote.checksum}; nothing was kept") from error
        fetched[str(path)] = pooch.file_hash(str(path))
    return fetched
