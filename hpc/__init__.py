"""The training system: one engine, shared networks, and a package for each method."""

import os
from typing import Any

# Large CPU tensors then lie on huge pages, which spares each training step most of its page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def load(run: str | os.PathLike[str], device: str | None = None, precision: str | None = None) -> Any:
    """A ready model that takes and returns physical units.

    `run` is RUN, RUN:best, RUN:last, RUN:step-N or a weights file. `precision` defaults to the run's own setting.
    """
    from hpc.trained import Trained

    return Trained(os.fspath(run)).model(device, precision)
