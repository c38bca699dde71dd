"""The training system: one engine, shared networks, and a package for each method."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def load(
    run: str | os.PathLike[str],
    device: "str | int | torch.device | None" = None,
    precision: "str | torch.dtype | None" = None,
) -> Any:
    """A ready model that takes and returns physical units.

    `run` is RUN, RUN:best, RUN:last, RUN:step-N or a weights file. `device` is anything that `torch.device` takes, and
    defaults to a GPU if there is one. `precision` is a dtype or its name, such as "bf16" or "float32", and defaults to
    the run's own setting.
    """
    from hpc.inference.trained import Trained

    return Trained(os.fspath(run)).model(device, precision)
