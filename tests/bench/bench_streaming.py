"""The streaming forecasters' speed against the plain FFT form, and their scores on held-out regimes."""

import itertools

import h5py
import numpy as np
import torch

import datastore
import hpc
from hpc.inference.importing import import_checkpoint
from hpc.streaming import scores
from hpc.streaming.config import Scoring
from hpc.streaming.harness import ORGANISERS
from tests.bench.measure import benchmark, experiment, interleaved, ratio, row
from tests.bench.study import on_each_core, result, simulated, trained, workplace
from tests.bench.training import Tuned, plain_fno_step
from tests.reference import streaming as plain
from tests.support import public


def scored(outputs, windows):
    pairs = zip(outputs, windows[1:], strict=True)
    return scores.from_sums([scores.window_sums(out[0], out[1:], truth, Scoring()) for out, truth in pairs])


@benchmark
def streaming(scratch):
    """At the organisers' size. The weights are a briefly trained network's, so that its forecasts resemble the flow."""
    store = datastore.open(simulated(scratch / "wake", "wake", "re=[10125]", "aoa=[10]", "frames=160"))
    windows = list(np.ascontiguousarray(store.read()[..., ::2, ::2].transpose(0, 2, 3, 1)).reshape(-1, 20, 32, 64, 2))
    tuned = Tuned("streaming/e033", store, "train.batch=1", "engine.precision=auto")
    net = plain.PlainFNO(heads=("fc_mean", "fc_fluct"))
    plain_step = plain_fno_step(tuned, net)
    ratio(f"FNO training step, {tuned.dtype}", *interleaved(tuned.step, plain_step, repeats=9, warm=4), least=2.5)
    exact = Tuned("streaming/e033", store, "train.batch=1")
    ratio("FNO training step, torch.float32", *interleaved(exact.step, plain_step, repeats=9, warm=4))
    for trainer in (tuned, exact):  # a live forecaster has no loader threads beside it
        trainer.close()
    torch.save(net.state_dict(), scratch / "fno.pt")
    import_checkpoint(scratch / "fno.pt", scratch / "run", None, None)
    expected = np.array(list(plain.e033(net.eval(), ORGANISERS, windows[:-1])))
    compact = Tuned("streaming/default", store)
    compact.model.compute_dtype = compact.dtype
    models = {
        "fp32": (hpc.load(scratch / "run", precision="fp32"), 4),
        "bf16": (hpc.load(scratch / "run", precision="bf16"), 7),
    }
    for name, (model, least) in (models | {"streaming/default": (compact.model, 20)}).items():
        stream = model.stream()

        def ours(stream=stream):
            stream.reset()
            return np.array([torch.stack(stream.step(window)).cpu() for window in windows[:-1]])

        outputs, times = ours(), interleaved(ours, lambda: list(plain.e033(net, ORGANISERS, windows[:-1])))
        ratio(f"adapted step, {name}", *(taken / len(outputs) for taken in times), least=least)
        if tuned.device.type == "cuda":
            row("  time", 1e3 * times[0] / len(outputs), "ms", most=1.5)
        if name == "fp32":
            row("  relative error", np.linalg.norm(outputs - expected) / np.linalg.norm(expected), "", most=1e-5)
        elif name == "bf16":
            a, b = scored(outputs, windows), scored(expected, windows)
            row("  largest change of a score", max(abs(a[key] - b[key]) for key in a), "", most=0.01)
    row("streaming/default's parameters", sum(p.numel() for p in compact.model.parameters()) / 1e6, "M", most=5)
    row(
        "submission at the organisers' size",
        result("export", scratch / "run", "--submission", scratch / "out")["megabytes"],
        "MB",
        most=256,
    )


REDUCED_FNO = (
    "model.width=24",
    "model.modes=[4,12,16]",
    "model.hidden=64",
    "engine.precision=auto",
    "train.validate_every=0",
)
#: For each data set: the steps of the FNO's pretraining and fine-tuning, and those of the compact network.
STEPS = {"wake": (700, 1800, 3200), "jet": (700, 200, 400)}


def jet_store(folder):
    """The measured jet, scaled to the competition's fluctuations of 0.015 m/s and split by time."""
    if not (folder / "jet.zarr" / "zarr.json").exists():
        jet = np.load(public("piv_jet/jet.npz"))
        velocity = jet["mean"] + np.tensordot(jet["coef"], jet["modes"].astype("f4"), 1)
        velocity *= 0.015 / np.sqrt(velocity.var(0).mean())
        with h5py.File(folder / "jet.h5", "w") as file:
            file["u"], file["v"] = velocity[..., 0], velocity[..., 1]
        result("data", "convert", folder / "jet.h5", folder / "jet.zarr", "--dims", "t,y,x", "--dt", 1 / jet["fs_hz"])
    return folder / "jet.zarr"


@experiment
def streaming_comparison(scratch):
    folder = workplace(scratch)
    clean = simulated(folder / "clean.zarr", "wake", "piv=false", "frames=200")
    stores = {"wake": simulated(folder / "piv.zarr", "wake"), "jet": jet_store(folder)}

    def one(seed):
        found, base = {}, folder / f"pretrained-{seed}"
        before = trained(
            base,
            "streaming/pretrain",
            clean,
            *REDUCED_FNO,
            f"seed={seed}",
            f"train.steps={STEPS['wake'][0]}",
            "train.lr=3e-3",
        )
        for name, store in stores.items():
            fno, compact = folder / f"{name}-e033-{seed}", folder / f"{name}-default-{seed}"
            settings = (f"seed={seed}", f"train.steps={STEPS[name][1]}", "--init", base, "--allow-mismatch")
            seconds = before + trained(fno, "streaming/e033-holdout", store, *REDUCED_FNO, *settings)
            for adapter in ("none", "last_layer", "e033", "calibrated"):
                found[name, f"FNO, {adapter}"] = (
                    seconds,
                    result("replay", fno, f"adapter={adapter}")["rows"][0]["values"],
                )
            seconds = trained(compact, "streaming/default", store, f"seed={seed}", f"train.steps={STEPS[name][2]}")
            for entry in result("replay", compact)["rows"]:
                label = entry["labels"]["forecast"]
                found[name, "default" if label == "model" else label] = seconds * (label == "model"), entry["values"]
        return found

    seeds = [found for _, found in on_each_core(one, [0, 1])]
    for key in seeds[0]:
        means = {name: np.mean([found[key][1][name] for found in seeds]) for name in ("rel_l2", "tke", "mvpe", "sps")}
        finals = [found[key][1]["final_fixed_time"] for found in seeds]
        detail = (
            " ".join(f"{name} {value:.2f}" for name, value in means.items())
            + f"; seeds {np.round(finals, 2)}; {seeds[0][key][0]:.0f} s"
        )
        row(", ".join(key), np.mean(finals), "final", detail=detail)
    for data, (ours, least) in itertools.product(stores, (("FNO, calibrated", 2), ("default", 4.5))):
        margin = np.mean(
            [
                found[data, ours][1]["final_fixed_time"] - found[data, "FNO, e033"][1]["final_fixed_time"]
                for found in seeds
            ]
        )
        row(f"{data}: {ours} over E033", margin, "points", least if data == "wake" else None)
