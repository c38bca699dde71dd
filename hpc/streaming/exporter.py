"""A RealPDE submission: the very modules that replay uses, the weights, and a few lines to load them."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np

from datastore import InputError
from datastore.common.atomic_io import replacing
from hpc.engine.metadata import Json
from hpc.streaming.config import Config
from hpc.streaming.data import OFFICIAL_SIGMA
from hpc.streaming.model import Forecaster, adaptation

#: What a submission is made of, relative to the package `hpc`.
MODULES = [
    *(f"nets/{name}.py" for name in ("precision", "conv", "norm", "blocks", "unet", "fno")),
    *(f"streaming/{name}.py" for name in ("windows", "predictor", "intervals", "adapters", "calibrated", "live")),
    "streaming/harness.py",
]
#: The competition's window, in frames.
_WINDOW = 20
#: A submission may take 256 MB, of which this leaves 1% for the code and the archive's headers.
_MOST_WEIGHT_BYTES = 0.99 * 256_000_000
_ENTRY = '''"""A RealPDE Track 2 submission, exported by Eddyline."""

import os
import sys


def get_ttt_model(submission_dir, device):
    sys.path.insert(0, os.path.abspath(submission_dir))
    from eddyline_forecaster.streaming.harness import Harnessed

    return Harnessed(submission_dir, device)
'''


def export(recipe: Config, model: Forecaster, folder: Path) -> Json:
    """Writes a float32 model on the CPU into a new or empty folder, and describes what it wrote."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    if recipe.model.window != _WINDOW:
        raise InputError(
            f"the competition's windows have {_WINDOW} frames, and this model's have {recipe.model.window}"
        )
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    halved = sum(values.nbytes for values in weights.values()) > _MOST_WEIGHT_BYTES
    if halved:
        weights |= {name: values.astype(np.float16) for name, values in weights.items() if name.endswith("spectral")}
    if (size := sum(values.nbytes for values in weights.values())) > _MOST_WEIGHT_BYTES:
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
        settings = adaptation(recipe.evaluate, (OFFICIAL_SIGMA, OFFICIAL_SIGMA))  # the σ that it will be scored with
        about = {"architecture": asdict(model.architecture), "adaptation": asdict(settings), "dtype": dtype}
        (scratch / "forecaster.json").write_text(json.dumps(about, indent=1))
        (scratch / "submission.py").write_text(_ENTRY, "ascii")
        np.savez(scratch / "weights.npz", **weights)
    notes = ["The spectral weights are stored as fp16, to fit 256 MB."] if halved else []
    return {
        "submission": str(folder),
        "adapter": recipe.evaluate.adapter,
        "megabytes": round(size / 1e6, 1),
        "notes": notes,
    }
