"""A RealPDE submission: the very modules that replay uses, the weights, and a few lines to load them."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from datastore import InputError
from datastore.common.atomic_io import replacing
from hpc.streaming.config import Config

MODULES = [
    *(f"nets/{name}.py" for name in ("winograd", "blocks", "unet", "fno")),
    *(f"streaming/{name}.py" for name in ("predictor", "adapters", "calibrated", "live", "harness")),
]
_LIMIT = 256_000_000
_ENTRY = '''"""A RealPDE Track 2 submission, exported by Eddyline."""

import os
import sys


def get_ttt_model(submission_dir, device):
    sys.path.insert(0, os.path.abspath(submission_dir))
    from eddyline_forecaster.streaming.harness import Harnessed

    return Harnessed(submission_dir, device)
'''


def export(recipe: Config, model: Any, folder: Path) -> dict[str, Any]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    if recipe.model.window != 20:
        raise InputError(f"the competition's windows have 20 frames, and this model's have {recipe.model.window}")
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    halved = sum(values.nbytes for values in weights.values()) > 0.99 * _LIMIT
    if halved:
        weights |= {name: values.astype(np.float16) for name, values in weights.items() if name.endswith("spectral")}
    if (size := sum(values.nbytes for values in weights.values())) > 0.99 * _LIMIT:
        raise InputError(f"the weights take {size / 1e6:.0f} MB even as fp16, and a submission may take 256 MB")
    # The organisers' machine is unknown, so fewer bits are used only when they are asked for.
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(recipe.engine.precision, "float32")
    with replacing(folder.resolve()) as scratch:
        for module in MODULES:
            target = scratch / "eddyline_forecaster" / module
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(__file__).parent.parent / module, target)
            for package in target.parents[:2]:
                (package / "__init__.py").touch()
        about = {"model": recipe.model.model_dump(), "evaluate": recipe.evaluate.model_dump(), "dtype": dtype}
        (scratch / "forecaster.json").write_text(json.dumps(about, indent=1))
        (scratch / "submission.py").write_text(_ENTRY, "ascii")
        np.savez(scratch / "weights.npz", **weights)
    notes = ["The spectral weights are stored as fp16, to fit 256 MB."] * halved
    return {
        "submission": str(folder),
        "adapter": recipe.evaluate.adapter,
        "megabytes": round(size / 1e6, 1),
        "notes": notes,
    }
