"""From a researcher's raw files to a report in three commands, each scored against persistence on held-out frames.

EDDYLINE_STUDY names a folder that keeps the reports. EDDYLINE_STEPS changes the length of training.
"""

import json
import math
import os
import time

import numpy as np
import scipy.io
import torch
import xarray

from datastore.physics.navier_stokes import NavierStokes
from datastore.physics.plane import Vorticity
from datastore.physics.spectral import SpectralGrid
from datastore.physics.stepping import runge_kutta
from tests.bench.measure import experiment, row
from tests.bench.study import workplace
from tests.commands import run, run_json
from tests.support import public

#: The default recipe, with a network that one core trains in under a minute.
SMALL = ("model.width=16", "model.multipliers=[1,2]", "model.blocks=1", "model.history=3", "model.horizon=2")
REJECTED = 0.03


def vorticity_mat(folder):
    """Simulated Kolmogorov flow, laid out as the FNO papers' files are: (run, x, y, time)."""
    runs, frames, side = 8, 60, 32
    flow = Vorticity(n=side, frames=runs * frames, per_run=frames, spinup=10, interval=0.1)
    values = np.stack([pair[0] for pair in flow.run("cpu")]).reshape(runs, frames, side, side)
    scipy.io.savemat(folder / "ns.mat", {"vorticity": values.transpose(0, 3, 2, 1)})
    return folder / "ns.mat", "--dims", "n,x,y,t", "--dt", 0.1


def scalar_folders(folder):
    """Simulated forced 2D flow that stirs a temperature with a mean gradient, at three Reynolds numbers."""
    side, frames, dt, substeps = 32, 120, 0.2, 8
    box, points = SpectralGrid((side, side)), np.arange(side) * 2 * math.pi / side
    forcing = box.forward(torch.tensor(np.stack([np.sin(4 * points), 0 * points]))[..., None].expand(2, side, side))
    advection = NavierStokes(box, 0).advection

    def rate(modes):
        (u, v), (along_x, along_y) = box.inverse(modes[:2]), box.inverse(box.gradient * modes[2])
        stirred = -box.forward(u * along_x + v * along_y + v) * box.resolved
        return torch.cat([advection(modes[:2]) + forcing.to(modes), stirred[None]])

    for reynolds in (20, 35, 60):
        modes = box.forward(torch.randn(3, side, side, generator=torch.Generator().manual_seed(reynolds)))
        modes, saved = torch.cat([box.project(modes[:2]), modes[2:]]) * box.resolved * (box.k2 > 0), []
        for _ in range(frames + 60):
            for _ in range(substeps):
                modes = runge_kutta(modes, rate, -box.k2 / reynolds - 0.1, dt / substeps)
            saved.append(box.inverse(modes).numpy())
        u, v, temperature = np.stack(saved[-frames:], 1)
        fields = {name: (("time", "y", "x"), x) for name, x in {"u": u, "v": v, "T": 293 + temperature}.items()}
        dataset = xarray.Dataset(fields, {"time": dt * np.arange(frames), "y": points, "x": points})
        (folder / f"Re{reynolds}").mkdir()
        dataset.to_netcdf(folder / f"Re{reynolds}" / "simulated.nc")
    return (folder,)


def jet_text(folder):
    """The measured jet as OpenPIV writes it, one file a frame. Random vectors are rejected, with wild values."""
    jet, random = np.load(public("piv_jet/jet.npz")), np.random.default_rng(0)
    y, x = np.indices(jet["mean"].shape[:2]).reshape(2, -1) * 0.5
    for index, frame in enumerate(jet["mean"] + np.tensordot(jet["coef"][:300], jet["modes"].astype("f4"), 1)):
        rejected = random.random(len(x)) < REJECTED
        velocity = np.where(rejected[:, None], random.normal(0, 50, (len(x), 2)), frame.reshape(-1, 2))
        table = np.column_stack([x, y, velocity, rejected, 0 * x])
        np.savetxt(folder / f"jet_{index:04d}.txt", table, "%.4f", "\t", header="x\ty\tu\tv\tflags\tmask")
    return folder, "--dt", 0.0005


#: For each case: its files, and the steps and batch that take about half a minute.
CASES = {
    "2D vorticity from a .mat file (simulated)": (vorticity_mat, 600, 4),
    "a scalar at three Reynolds numbers (simulated)": (scalar_folders, 600, 4),
    "the measured jet as PIV text": (jet_text, 600, 1),
}


@experiment
def own_data(scratch):
    """The report shows the validation frames. The test frames, which chose nothing, are scored afterwards."""
    torch.set_num_threads(1)
    for name, (write, steps, batch) in CASES.items():
        folder = workplace(scratch) / write.__name__
        (folder / "raw").mkdir(parents=True)
        source, *options = write(folder / "raw")
        store, out, began = folder / "flow.zarr", folder / "run", time.process_time()
        length = (f"train.steps={os.environ.get('EDDYLINE_STEPS', steps)}", f"train.batch={batch}")
        run("data", "convert", source, store, *options)
        run("train", "refiner/default", "--store", store, "--out", out, *SMALL, *length)
        run("report", out)
        taken = f"{time.process_time() - began:.0f} s of one core"
        last = json.loads((out / "validation.jsonl").read_text().splitlines()[-1])
        row(name, last["vrmse"] / last["persistence_vrmse"], "× pers.", most=1, detail=f"validation VRMSE; {taken}")
        rounds = {}
        for line in run_json("evaluate", out)["rows"]:
            rounds.setdefault(line["labels"]["round"], {})[line["labels"]["forecast"]] = line["values"].get("vrmse")
        for number, found in rounds.items():
            detail = ", ".join(f"{forecast} {value:.3f}" for forecast, value in found.items() if value is not None)
            row(
                f"  test VRMSE, round {number}", found["model"] / found["persistence"], "× pers.", most=1, detail=detail
            )
