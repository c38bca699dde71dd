"""VTV-FM against closed forms and its plain form."""

import shutil
from types import SimpleNamespace

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import datastore
import hpc
from datastore.physics.simulation import flow_class
from hpc.engine.task import FirstStart, Resources
from hpc.vtvfm import objective, pairing, samplers, scores
from hpc.vtvfm.bridge import Hermite, closure, divergence_target, embed
from hpc.vtvfm.config import LossTerms
from hpc.vtvfm.fid import FrechetEvaluator
from hpc.vtvfm.task import GeneratorTask
from jobs.recipes import resolve
from tests.reference import vtvfm as plain
from tests.support import EXACT, assert_agree, cli, cli_json, public, real_cifar, refused

ENDS = st.tuples(st.integers(0, 999), st.floats(0.3, 3), st.booleans())


def ends(seed, observed):
    x0, v0, x1, v1 = torch.randn(4, 6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return x0, v0, x1, v1 if observed else None


def action(path, duration):
    """Simpson's rule, which is exact for the square of a line."""
    return sum(w * path.at(s * duration)[2].square().sum(1) for s, w in ((0, 1), (0.5, 4), (1, 1))) * duration / 6


@given(ENDS)
def test_the_bridge_meets_its_ends_and_costs_its_action(case):
    seed, duration, observed = case
    x0, v0, x1, v1 = ends(seed, observed)
    path = Hermite.between(x0, v0, x1, v1, duration)
    torch.testing.assert_close(path.at(0)[:2], (x0, v0))
    torch.testing.assert_close(path.at(duration)[:2], (x1, v1 if observed else closure(x0, v0, x1, duration)))
    sources, targets = (torch.cat(parts, 1) for parts in embed(x0, v0, x1, v1, duration))
    torch.testing.assert_close((sources - targets).square().sum(1), action(path, duration))
    best = closure(x0, v0, x1, duration).requires_grad_()
    least = action(Hermite.between(x0, v0, x1, best, duration), duration)
    assert (
        torch.autograd.grad(least.sum(), best)[0].abs().max() < 1e-9 and (least <= action(path, duration) + 1e-9).all()
    )


@given(ENDS)
def test_every_term_vanishes_on_the_bridge(case):
    seed, duration, observed = case
    x0, v0, x1, v1 = ends(seed, observed)

    def exact(x, v, t, label):  # the bridge from here to the same end
        copies = len(x) // len(x1)
        return Hermite.between(
            x, v, x1.repeat(copies, 1), v1.repeat(copies, 1) if observed else None, duration - t[:, None]
        ).at(0)[2]

    t = torch.linspace(0, 0.99, 6, dtype=torch.float64) * duration
    batch = {"x0": x0, "v0": v0, "x1": x1, "t": t, "probed": slice(None), "probe_weight": 1.0} | (
        {"v1": v1} if observed else {}
    )
    assert max(objective.terms(exact, batch, LossTerms(), duration).values()) < 1e-10
    assert max(plain.losses(exact, batch, duration, 0.02 * duration).values()) < 1e-10
    divergence = objective.mean_divergence(exact, x0, v0, t, None, None) * (duration - t)
    assert divergence.tolist() == pytest.approx([-4 if observed else -3] * 6) == [divergence_target(observed)] * 6


@pytest.mark.parametrize(
    ("name", "order", "calls"),
    [("euler", 1, 1), ("taylor2", 1, 1), ("heun", 2, 2), ("verlet", 2, 2), ("multistep", 3, 1)],
)
def test_each_sampler_shows_its_order(name, order, calls):
    made = []

    def field(x, v, t):  # solved by x = sin 3t + t
        made.append(t)
        return -9 * (x - t) - (v - 3 * np.cos(3 * t) - 1)

    x0, v0 = torch.tensor([[0.0], [4.0]], dtype=torch.float64)
    coarse, fine = (
        abs(samplers.FIXED_STEP[name](field, x0, v0, 1.3, n).item() - np.sin(3.9) - 1.3) for n in (200, 400)
    )
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.15) and len(made) == 600 * calls
    assert samplers.dopri5(field, x0, v0, 1.3, 1e-7).item() == pytest.approx(np.sin(3.9) + 1.3, abs=1e-5)


def test_distances_against_closed_forms():
    random = np.random.default_rng(0)
    turn, a, b = np.linalg.qr(random.standard_normal((5, 5)))[0], random.random(5), np.r_[0, random.random(4)]
    distance = scores.frechet(np.zeros(5), turn * a**2 @ turn.T, np.ones(5), turn * b**2 @ turn.T)
    assert distance == pytest.approx(5 + np.square(a - b).sum())
    p, q = np.array([[2, 1], [1, 1.0]]), np.array([[1, -0.5], [-0.5, 3]])
    cross = np.sqrt(np.trace(p @ q) + 2 * np.sqrt(np.linalg.det(p @ q)))
    assert scores.frechet(np.zeros(2), p, np.zeros(2), q) == pytest.approx(7 - 2 * cross)
    points, (x, y) = random.standard_normal((50, 2)), random.standard_normal((2, 300, 1, 8, 8))
    assert scores.wasserstein(points, points[::-1] + np.array([3, 4])) == pytest.approx(5)
    assert abs(scores.mmd(x, y)) < 1e-3 and scores.mmd(x + 1, y) == pytest.approx(
        2 * np.exp(-0.5) * (1 - np.exp(-0.25)), rel=0.1
    )
    assert scores.spectrum_gap(scores.power_spectrum(10 * x), scores.power_spectrum(x)) == pytest.approx(2)
    assert scores.gradient_energy(x) == pytest.approx(4, rel=0.05)


def test_pairing_real_images():
    images, random = real_cifar()[0][:256].reshape(256, -1) / 127.5 - 1, np.random.default_rng(0)
    sources = 2**0.5 * random.standard_normal(images.shape)
    costs = ot.dist(sources, images)
    exact = pairing.partners(sources, images, "exact", 0, random.random(256))
    plan = pairing.entropic_plan(pairing.centred_costs(sources, images), 0.3)
    assert sorted(exact) == list(range(256)) and pairing.marginal_error(plan) < 1e-4
    assert (costs.mean() - (plan * costs).sum()) / (costs.mean() - costs[range(256), exact].mean()) > 0.8
    drawn = pairing.partners(sources, images, "sinkhorn", 0.3, random.random(256))
    centred = pairing.centred_costs(sources, images)
    assert 150 < len(set(drawn)) < 240
    assert centred[range(256), drawn].mean() == pytest.approx((plan * centred).sum(), rel=0.05)


@pytest.mark.filterwarnings("ignore:Warning. numerical errors")
def test_a_plan_that_does_not_converge_is_an_error():
    with pytest.raises(datastore.common.errors.Failure, match="marginals"):
        pairing.entropic_plan(pairing.centred_costs(*np.random.default_rng(0).standard_normal((2, 12, 2))), 1e-7)


@pytest.mark.parametrize("name", ["ns2d", "ks2d"])
def test_stored_tangents_match_a_finite_difference_of_the_solver(simulate, name):
    snapshot, tangent = torch.from_numpy(simulate(name, n=32, frames=2, per_run=2).read()).double().unbind(1)
    flow = flow_class(name)(n=32)
    box = flow.box(torch.float64)
    one, two = (box.inverse(flow.advance(box.forward(snapshot), flow.equation(box), h)) for h in (1e-3, 2e-3))
    assert ((4 * one - two - 3 * snapshot) / 2e-3 - tangent).norm() < 1e-3 * tangent.norm()
    assert tangent.std() > 0.02 * snapshot.std() > 0.01


@pytest.fixture(scope="module")
def stores(simulate, pictures):
    return {
        "points": simulate("points", frames=3000).path,
        "images": pictures,
        "snapshots": simulate("ks2d", n=8, frames=60, spinup=5).path,
    }


@pytest.mark.parametrize("kind", ["points", "images", "snapshots"])
@pytest.mark.parametrize("recompute", ["none", "blocks"])
def test_the_objective_matches_its_plain_form(stores, kind, recompute):
    options = [
        "objective.probe_every=1",
        "objective.gap=0.3",
        "bridge.duration=1.5",
        f"model.conditional={kind == 'images'}",
    ]
    task = GeneratorTask(resolve("vtvfm/smoke", options), datastore.open(stores[kind]))
    model = task.create(FirstStart())
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape)
    task.prepare(model, Resources(torch.device("cpu"), 1 << 22, 1))
    task.set_recomputation(model, recompute)
    batch = task.batch(0, range(8))
    ours, theirs = task.loss(model, batch), plain.losses(model, batch, 1.5, 0.45)
    for name in theirs:
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=1e-5)
        slopes = (torch.autograd.grad(x[name], next(model.parameters()), retain_graph=True) for x in (ours, theirs))
        torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-4)
    if kind == "images":  # the fixture's class is its brightness
        assert torch.equal((batch["x1"].mean((1, 2, 3)) > 0).long(), batch["label"])


def test_a_periodic_network_can_tell_where_it_is(simulate):
    model = GeneratorTask(resolve("vtvfm/smoke"), simulate("ns2d", n=16, frames=40, spinup=2)).create(FirstStart())
    model.net.final_conv.weight.data.normal_()
    blank = torch.zeros(1, 1, 16, 16)
    assert model(blank, blank, torch.tensor([0.5]))[0, 0].mean(1).std() > 0.1


def test_the_untrained_field_is_exact_for_gaussian_data(stores):
    for kind in ("images", "snapshots"):
        model = GeneratorTask(resolve("vtvfm/smoke"), datastore.open(stores[kind])).create(FirstStart())
        x, v = torch.randn(2, 100, *model.shape)
        end = samplers.multistep(lambda x, v, t: model(x, v, torch.full((100,), t)), x, v, 1, 30)  # noqa: B023
        assert end.std().item() == pytest.approx(1, abs=0.03) and (end - x).std() > 0.3


@pytest.fixture(scope="module")
def trained(pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("vtvfm")
    arguments = [
        "train",
        "vtvfm/smoke",
        "--store",
        pictures,
        *EXACT,
        "model.conditional=true",
        "data.flip=true",
        "train.batch=10",
        "bridge.block=6",
    ]
    cli(*arguments, "--out", out)
    return arguments, out


def test_the_full_objective_agrees_across_ranks(trained, tmp_path):
    cli(
        *trained[0], "--out", tmp_path, "--nproc", 2, "train.micro_batch=2", "engine.backend=deepspeed", "engine.zero=2"
    )
    assert_agree(tmp_path, trained[1])


def test_samples_are_the_same_however_they_are_shared(trained, tmp_path):
    run = trained[1]
    expected = hpc.load(run).sample(150)
    assert not cli_json("sample", run, "-n", 150, "--out", tmp_path / "s", "--part", "1/3")["complete"]
    assert cli_json("sample", run, "-n", 150, "--out", tmp_path / "s", "--nproc", 2)["calls"] == 4
    store = datastore.open(tmp_path / "s")
    np.testing.assert_array_equal(store.read(), expected)
    assert store.per_frame("label").tolist() == [0, 1] * 75 and [p.name for p in tmp_path.iterdir()] == ["s"]
    cli("sample", run, "--out", tmp_path / "grid.png")
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / "grid.png"))[:8, 8:16], expected[1].transpose(1, 2, 0)
    )
    assert Image.open(tmp_path / "grid@4x.png").size == (256, 256) and (run / "previews" / "step-20.png").exists()
    assert "--overwrite" in refused("sample", run, "--out", tmp_path / "grid.png", "seed=1")


class StandIn(torch.nn.Module):
    def forward(self, images: torch.Tensor, return_features: bool = False) -> torch.Tensor:
        return images.mean((2, 3)) if return_features else images


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_frechet_path_with_a_stand_in_network(trained, pictures, tmp_path):
    run = shutil.copytree(trained[1], tmp_path / "run")
    files = [f"evaluate.fid_network={tmp_path}/net.pt", f"evaluate.fid_statistics={tmp_path}/stats.npz"]
    assert "FID needs" in refused(
        "submit", "--cluster", "local", "--dir", tmp_path / "job", "--", "evaluate", run, *files
    )
    torch.jit.script(StandIn()).save(tmp_path / "net.pt")
    np.savez(tmp_path / "stats.npz", mu=np.full(3, 100), sigma=np.eye(3))
    result = cli_json("evaluate", run, *files, "samples=300", "--nproc", 2)
    features = hpc.load(run).sample(300).mean((2, 3))
    expected = scores.frechet(features.mean(0), np.cov(features.T), np.full(3, 100), np.eye(3))
    assert result["rows"][0]["values"] == pytest.approx({"calls": 4, "frechet": expected}, rel=1e-5)
    rows = cli_json("evaluate", run, "sampler=all", "draws=1", "tolerance=1e-3")["rows"]
    assert [row["values"].get("calls") for row in rows if row["labels"]["samples"] != "dopri5"] == [
        4,
        8,
        4,
        8,
        4,
        None,
        None,
    ]
    cli("report", run)
    assert (run / "report.html").read_text().count("data:image/png") == 4 and "is not FID" in (
        run / "report.html"
    ).read_text()


def test_the_fid_network_runs_in_full_float32(pictures, tmp_path):
    np.savez(tmp_path / "stats.npz", mu=np.zeros(3), sigma=np.eye(3))
    files = [f"evaluate.fid_{name}={tmp_path}/stats.npz" for name in ("network", "statistics")]
    recipe, store = resolve("vtvfm/smoke", [*files, "evaluate.samples=2", "evaluate.steps=1"]), datastore.open(pictures)
    evaluator, seen = FrechetEvaluator(recipe, store, "train"), []

    def network(images, return_features):
        switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
        seen.append(([switch.fp32_precision for switch in switches], torch.is_autocast_enabled("cpu")))
        return images.mean((2, 3))

    evaluator._network = SimpleNamespace(to=lambda device: network)
    with torch.backends.cudnn.flags(allow_tf32=True), torch.autocast("cpu"):
        evaluator.score(GeneratorTask(recipe, store).create(FirstStart()), 0)
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert seen == [(["ieee", "ieee"], False)]


def test_the_2d_pipeline(tmp_path):
    table = public("datasaurus/DatasaurusDozen-Long.tsv")
    cli(
        "submit",
        "--cluster",
        "local",
        "--dir",
        tmp_path,
        "--wait",
        "vtvfm-2d",
        f"datasaurus={table}",
        "shapes=star",
        "recipe=vtvfm/smoke",
    )
    rows = [row for row in cli_json("collect", tmp_path)["rows"] if "w2_over_floor" in row["values"]]
    assert [(row["labels"]["shape"], "in_sample" in row["labels"]) for row in rows] == [("dino", True), ("star", False)]


def test_the_cifar_pipeline_needs_its_fid_files_before_it_queues(pictures, tmp_path):
    submit = ("submit", "--cluster", "local", "vtvfm-cifar", f"source={pictures.parent / 'in'}", "--dry-run")
    assert "stage evaluate: FID needs fid/inception" in refused(*submit, cwd=tmp_path)
    assert len(cli(*submit, "recipe=vtvfm/smoke", "parts=2", cwd=tmp_path).stdout.splitlines()) == 15
