"""At full size, with shapes only: a recipe's planned memory is at or above its live peak, and within 25% of it.

`make test` takes a few recipes on one card each. `make test-memory` takes every shipped recipe on every card.
"""

import numpy as np
import pytest
import torch

import datastore
import eddyline
from datastore import InputError
from datastore.common.progress import Progress
from hpc.engine import memory, start
from hpc.engine.devices import autocast
from hpc.engine.placement import Placement
from hpc.engine.process_group import ProcessGroup
from hpc.engine.request import Request
from hpc.engine.run import Run, State
from hpc.engine.stop import Stop
from hpc.engine.task import FirstStart
from hpc.methods import method
from jobs.recipes import resolve, shipped
from tests.support import convert

CARDS_GB = (12, 24, 40, 80)
QUICK = [("refiner/paper-fit", 24), ("refiner/smoke", 12), ("vtvfm/cifar10-cpu", 12), ("streaming/pretrain", 12)]
SPLITS = {"train": [range(10)], "val": [range(10, 20)], "test": []}


@pytest.fixture(scope="module")
def small_cubes(simulate):
    store = simulate("fit", n=16, frames=20, spinup=0.5, viscosity=0.03)
    store.set_splits(SPLITS, "one window each")
    return store


@pytest.fixture(scope="module")
def cubes(small_cubes, tmp_path_factory):
    """128³, by tiling a periodic box, so that what is fitted to the small one holds for this one too."""
    frames = np.tile(small_cubes.read(), (1, 1, 8, 8, 8))
    described = {"dims": "t,c,z,y,x", "names": "u,v,w,p", "periodic": "xyz", "spacing": small_cubes.spacing}
    store = eddyline.convert(frames, tmp_path_factory.mktemp("cubes") / "s", dt=small_cubes.dt, **described)
    store.set_splits(SPLITS, "one window each")
    return store


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("images"), np.random.default_rng(0).integers(10, size=(300, 3073))
    for name, count in (("data_batch_1.bin", 300), ("test_batch.bin", 64)):
        records[:count].astype(np.uint8).tofile(folder / name)
    return convert(folder, folder.with_suffix(".zarr"))


@pytest.fixture(scope="module")
def snapshots(simulate):
    return simulate("ns2d", n=64, frames=200, spinup=0.1, interval=0.01)


@pytest.fixture(scope="module")
def points(simulate):
    return simulate("points", frames=4000)


def store_for(name, request):
    if name.startswith("streaming"):
        return datastore.open(request.getfixturevalue("wake"))
    if name.startswith("refiner"):
        return request.getfixturevalue("cubes")
    fixture = "points" if "toy" in name else "images" if "cifar" in name or "smoke" in name else "snapshots"
    return request.getfixturevalue(fixture)


def beginning_without_values(name, store, request):
    """Fitting needs values, so a narrow model is fitted on the CPU, and the real one takes its decisions."""
    recipe, entry = resolve(name), method(name.split("/")[0])
    narrow = resolve(name, ["model.width=32" if recipe.method == "vtvfm" else "model.width=4"])
    fitting = request.getfixturevalue("small_cubes") if recipe.method == "refiner" else store
    fitted = entry.task(narrow, fitting).create(FirstStart())
    data = fitted.data if fitting is store else fitted.data.model_copy(update={"space": list(store.space)})
    with torch.device("meta"):
        model, ema = (entry.model(recipe, data, start._fitted(fitted)) for _ in range(2))
    return start.Beginning(model, ema.requires_grad_(False) if recipe.train.ema else model, State(), None, None)


def planned_and_live(name, gigabytes, request, card):
    """The plan, and the most bytes alive in a whole step and a validation with its preview."""
    recipe, store = resolve(name), store_for(name, request)
    beginning = beginning_without_values(name, store, request)
    card.start_afresh()
    card.total, card.shapes_only = gigabytes * 10**9, True
    group, task = ProcessGroup(Placement(threads=1), recipe.engine), method(recipe.method).task(recipe, store)
    dtype = torch.float32 if recipe.engine.precision == "fp32" else torch.bfloat16
    footprint = start.prepare(task, beginning, group, dtype, memory.budget(recipe, group))
    training = Request(recipe, store, Run(request.getfixturevalue("tmp_path")))
    quiet = {"stop": Stop(), "progress": Progress("step", enabled=False)}
    trainer = start.assemble(training, task, beginning, footprint, group=group, dtype=dtype, **quiet)
    assert trainer.train_step().fault is None
    if task.validations:
        task.validations = 1
        assert trainer.validation_scores()
        with torch.no_grad(), autocast(group.device, dtype):
            task.preview(trainer.ema.eval(), request.getfixturevalue("tmp_path") / "preview.png")
    trainer.prefetcher.close()
    print(f"{name} on {gigabytes} GB: {footprint.plan.describe()}; live {card.peak / 2**30:.3f} GiB")
    return footprint.plan, card.peak


@pytest.mark.parametrize(("name", "gigabytes"), QUICK)
def test_the_plan_covers_the_live_peak(request, card, name, gigabytes):
    plan, live = planned_and_live(name, gigabytes, request, card)
    assert live <= plan.memory <= 1.25 * live


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", shipped())
def test_every_recipe_on_every_card(request, card, name):
    refused = []
    for gigabytes in CARDS_GB:
        try:
            plan, live = planned_and_live(name, gigabytes, request, card)
        except InputError as error:
            assert "each rank has" in str(error)
            print(f"{name} on {gigabytes} GB: refused: {error}")
            refused.append(gigabytes)
            continue
        assert live <= plan.memory <= 1.25 * live
        if (plan.accumulation, plan.recompute) == (1, "none"):  # a larger card gets this very plan
            break
    assert refused in ([], [12])
