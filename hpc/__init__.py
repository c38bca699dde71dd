"""The training system: one engine, shared networks, and a package for each method."""

import ctypes
import os
from typing import Any

# Large CPU tensors then lie on huge pages, which spares each training step most of its page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# glibc returns freed tensors to the kernel, and the next step faults them in again. This keeps up to 256 MiB.
if _mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
    _mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
    _mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at the most that glibc would raise it to by itself


def load(run: str | os.PathLike[str], device: str | None = None, precision: str | None = None) -> Any:
    """A ready model that takes and returns physical units.

    `run` is RUN, RUN:best, RUN:last, RUN:step-N or a weights file. `precision` defaults to the run's own setting.
    """
    from hpc.inference.trained import Trained

    return Trained(os.fspath(run)).model(device, precision)
