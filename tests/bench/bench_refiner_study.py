"""The default refiner against the paper's recipe at a reduced size, on under-resolved simulated turbulence."""

from pathlib import Path

import numpy as np

from datastore.common.atomic_io import read_json
from hpc.inference.evaluation import details_file
from tests.bench.measure import experiment
from tests.bench.study import on_each_core, result, simulated, trained, workplace

UNDER_RESOLVED = {"fit": ("n=96", "stride=3", "viscosity=0.0035"), "tgv": ("n=96", "stride=3")}
REDUCED = ("model.width=32", "model.multipliers=[1,2,2]")
#: Each recipe gets the same search over learning rates. The paper's EMA is warmed up, as a short run needs.
PAPER, DEFAULT = ("refiner/paper-fit", "train.ema_warmup=true", "train.warmup=20"), ("refiner/default",)
BASE = (
    *DEFAULT,
    "model.prior=true",
    "model.periodic=true",
    "data.augment=true",
    "data.rounds=1",
    "data.crop=null",
    "train.lr=1e-3",
)
VARIANTS = {
    **{f"paper, lr {lr}": (*PAPER, f"train.lr={lr}") for lr in ("3e-4", "1e-3", "3e-3")},
    **{f"base, lr {lr}": (*BASE, f"train.lr={lr}") for lr in ("3e-4", "1e-3", "3e-3")},
    "no solver prior": (*BASE, "model.prior=false"),
    "no prior, no residual": (*BASE, "model.prior=false", "model.residual=false"),
    "zero padding": (*BASE, "model.periodic=false"),
    "no augmentation": (*BASE, "data.augment=false"),
    "eight 16³ crops a step": (*BASE, "data.crop=16", "train.batch=8"),
    "two rounds": (*BASE, "data.rounds=2"),
    "K = 2 on noise": (*BASE, "refine.levels=2"),
    "K = 2 on own errors": (
        *BASE,
        "refine.levels=2",
        "refine.own_errors=true",
        "refine.sigma_max=0.5",
        "refine.sigma_min=0.25",
    ),
}


#: The paper's recipe is searched on the Taylor-Green vortex too.
VARIANTS |= {f"tgv {name}": settings for name, settings in VARIANTS.items() if name.startswith("paper")}


def errors(evaluation, name="model"):
    return [row["values"]["rmse"] for row in evaluation["rows"] if row["labels"]["forecast"] == name]


def show(name, values, more=""):
    print(f"{name:<36}", *(f"{value:.4f}" for value in values), more, flush=True)


@experiment
def refiner_ingredients(scratch):
    """RMSE in rounds 1 to 3 on validation frames of FIT, after 120 steps of each variant on one seed."""
    folder = workplace(scratch)
    stores = {flow: simulated(folder / f"{flow}.zarr", flow, *settings) for flow, settings in UNDER_RESOLVED.items()}

    def one(name):
        (recipe, *overrides), run = VARIANTS[name], folder / name
        store = stores["tgv" if name.startswith("tgv") else "fit"]
        seconds = trained(run, recipe, store, *REDUCED, *overrides, "train.steps=120", "train.validate_every=0")
        settings = [[], ["levels=0"]] if name.startswith(("K = 2", "paper")) else [[]]
        return seconds, [result("evaluate", run, "--split", "val", "stride=10", *extra) for extra in settings]

    for name, (seconds, scored) in on_each_core(one, list(VARIANTS)):
        show(name, errors(scored[0]), f"{seconds:.0f} s")
        for without in scored[1:]:
            show("  the same weights at K = 0", errors(without))
        for baseline in ("solver", "persistence") if name == "base, lr 1e-3" else ():
            show(f"  {baseline}", errors(scored[0], baseline))


#: Steps that take about six minutes of one core, with the learning rates that `refiner_ingredients` favours.
CONTENDERS = {"default": (*DEFAULT, "train.steps=650"), "paper": (*PAPER, "train.lr=1e-3", "train.steps=1000")}


@experiment
def refiner_symmetries(scratch):
    """Augmentation and periodic padding need more than one pass to show, so they get the comparison's length."""
    folder = workplace(scratch)
    store, (recipe, *settings) = simulated(folder / "fit.zarr", "fit", *UNDER_RESOLVED["fit"]), CONTENDERS["default"]
    changes = {"default": [], "unaugmented": ["data.augment=false"], "unwrapped": ["model.periodic=false"]}

    def one(name):
        run = folder / f"fit-{name}-0"
        seconds = trained(run, recipe, store, *REDUCED, *settings, *changes[name], "train.validate_every=0")
        return seconds, result("evaluate", run, "--split", "val", "stride=10")

    for name, (seconds, scored) in on_each_core(one, list(changes)):
        show(name, errors(scored), f"{seconds:.0f} s")


def drift(evaluation):
    """The worst energy error of any frame, and the worst factor in any round's spectrum up to 2/3 of the top shell."""
    curves = read_json(details_file(Path(evaluation["path"])))["curves"]
    energy, spectrum = (
        np.array([[r[key] for r in curves[name]] for name in ("model", "truth")], float)
        for key in ("energy", "spectrum")
    )
    factors = (spectrum[0, :, 1] / spectrum[1, :, 1])[:, : 2 * spectrum.shape[-1] // 3]
    worst = np.abs(energy[0] / energy[1] - 1).max(), np.exp(np.abs(np.log(factors)).max())
    return "energy within {:.1%}, spectrum within ×{:.2f}".format(*worst)


@experiment
def refiner_comparison(scratch):
    """RMSE in rounds 1 to 3 at equal processor time. FIT is scored on a fresh simulation, TGV on its held-out end."""
    folder = workplace(scratch)
    stores = {flow: simulated(folder / f"{flow}.zarr", flow, *settings) for flow, settings in UNDER_RESOLVED.items()}
    fresh = simulated(folder / "fresh.zarr", "fit", *UNDER_RESOLVED["fit"], "seed=1", "frames=130")
    scoring = {"fit": ("--store", fresh, "--split", "all", "stride=25"), "tgv": ("--split", "test")}
    cases = [(flow, name, seed) for seed in (0, 1) for flow in stores for name in CONTENDERS]

    def one(case):
        flow, name, seed = case
        recipe, *overrides = CONTENDERS.get(name, (*DEFAULT, "train.steps=60", "train.warmup=5"))
        run = folder / f"{flow}-{name}-{seed}"
        seconds = trained(run, recipe, stores[flow], *REDUCED, *overrides, f"seed={seed}", "train.validate_every=0")
        scored = {"": result("evaluate", run, *scoring[flow])}
        if name == "paper":
            scored["  the same weights at K = 0"] = result("evaluate", run, *scoring[flow], "levels=0")
        long = (flow, name) == ("fit", "default") and result(
            "evaluate", run, *scoring[flow], "stride=100", "--rounds", 20
        )
        return seconds, scored, long

    for (flow, name, seed), (seconds, scored, long) in on_each_core(
        one, cases + [(flow, "short default", 0) for flow in stores]
    ):
        for label, evaluation in scored.items():
            show(label or f"{flow}, {name}, seed {seed}", errors(evaluation), "" if label else f"{seconds:.0f} s")
        for baseline in ("solver", "persistence") if name == "default" and not seed else ():
            show(f"  {baseline}", errors(scored[""], baseline))
        if long:
            show(f"  over 100 frames: {drift(long)}", [])
