"""The study of docs/accuracy.md. EDDYLINE_STUDY names the folder in which fluidsim_flow.py has left its files."""

import math

import numpy as np
import pytest

import eddyline
from tests.bench.measure import experiment
from tests.bench.study import on_each_core, result, trained, workplace
from tests.support import public

REDUCED = ("model.width=32", "model.multipliers=[1,2,2]")
FNO = ("model.network=tests.bench.rivals:FNO", "model.prior=false", "model.options.width=32")
PLANE_FNO = ("refiner/spectral", *FNO, "model.options.modes=24")
UNET = ("refiner/spectral", *REDUCED, "model.prior=false")
PAPER = ("refiner/paper-fit", *REDUCED, "train.ema_warmup=true", "train.warmup=20")
#: For each store and contender: its recipe, the steps of its budget, and the learning rate that its search favoured.
TURBULENCE = {
    ("box", "default"): ("refiner/default", "train.steps=350"),
    ("box", "ensemble"): ("refiner/ensemble", "train.steps=850", "evaluate.members=4"),
    ("box", "fast"): ("refiner/fast", "train.steps=250"),
    ("box", "spectral"): ("refiner/spectral", *REDUCED, "train.steps=760", "train.lr=2e-3"),
    ("box", "paper"): (*PAPER, "train.steps=780", "train.lr=1e-3"),
    ("box", "fno"): ("refiner/spectral", *FNO, "model.options.modes=16", "train.steps=750", "train.lr=2e-2"),
    ("part", "default"): ("refiner/default", "train.steps=400"),
    ("part", "spectral"): ("refiner/spectral", *REDUCED, "train.steps=1300", "train.lr=1e-3"),
}
PLANES = {
    ("plane", "default"): ("refiner/default", "train.steps=400"),
    ("plane", "fno"): (*PLANE_FNO, "train.steps=575", "train.lr=2e-2"),
    ("plane", "unet"): (*UNET, "train.steps=317", "train.lr=3e-3"),
    ("jet", "default"): ("refiner/default", "train.steps=450"),
    ("jet", "fno"): (*PLANE_FNO, "model.options.padding=0.1", "train.steps=383", "train.lr=5e-3"),
    ("jet", "unet"): (*UNET, "train.steps=260", "train.lr=3e-3"),
}


def generated(folder, name):
    if not (folder / f"{name}.npz").exists():
        pytest.skip(f"run tests/bench/fluidsim_flow.py {folder} first")
    saved = np.load(folder / f"{name}.npz")
    frames = saved["frames"]
    return frames, {"dt": float(saved["dt"]), "spacing": str(2 * math.pi / frames.shape[-1])}


def compare(folder, contenders, scores, *settings):
    """Trains each on one core, and prints its processor seconds and its scores on the test frames."""

    def one(case):
        (recipe, *overrides), run = contenders[case], folder / "-".join(case)
        seconds = trained(run, recipe, folder / f"{case[0]}.zarr", *overrides, "train.validate_every=0")
        return seconds, result("evaluate", run, *settings)["rows"]

    for case, (seconds, rows) in on_each_core(one, list(contenders)):
        print(*case, f"{seconds:.0f} s")
        for row in rows:
            if shown := [f"{name} {row['values'][name]:.4f}" for name in scores if name in row["values"]]:
                print(" ", *row["labels"].values(), *shown, flush=True)


@experiment
def accuracy_in_3d(scratch):
    folder = workplace(scratch)
    frames, grid = generated(folder, "box")
    for name, part, periodic in (("box", frames, "xyz"), ("part", frames[..., :24, :24, :24], "none")):
        store = eddyline.convert(
            part, folder / f"{name}.zarr", dims="t,c,z,y,x", names="u,v,w,p", periodic=periodic, **grid
        )
        result("data", "split", store.path, "--fractions", "0.6,0.15,0.25")
    compare(folder, TURBULENCE, ("rmse", "mae", "crps", "spread_over_error"))


@experiment
def accuracy_in_2d(scratch):
    folder = workplace(scratch)
    frames, grid = generated(folder, "plane")
    eddyline.convert(frames[:, 0], folder / "plane.zarr", dims="t,y,x", names="vorticity", periodic="xy", **grid)
    jet = np.load(public("piv_jet/jet.npz"))
    velocity = (jet["mean"] + np.tensordot(jet["coef"], jet["modes"].astype("f4"), 1)).astype("f4")
    eddyline.convert(velocity, folder / "jet.zarr", dims="t,y,x,c", names="u,v", dt=5e-4, periodic="none")
    compare(folder, PLANES, ("vrmse", "vrmse.u", "vrmse.v"), "stride=10")
