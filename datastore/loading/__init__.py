"""From a store to training: the cache, and a torch Dataset of windows."""

from pkgutil import resolve_name
from typing import Any


def __getattr__(name: str) -> Any:
    """`WindowDataset` is imported when it is first named, since it brings in torch."""
    if name != "WindowDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name("datastore.loading.windows:WindowDataset")
