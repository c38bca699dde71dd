"""Streaming forecasts against their plain forms and the protocol's rules."""

import ast
import json
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import h5py
import numpy as np
import pytest
import torch
from scipy.stats import norm

import datastore
import hpc
from hpc.engine.task import FirstStart
from hpc.inference.importing import import_checkpoint
from hpc.streaming import live, scores
from hpc.streaming.calibrated import Blend
from hpc.streaming.config import Scoring
from hpc.streaming.exporter import MODULES
from hpc.streaming.harness import ORGANISERS
from hpc.streaming.intervals import BestScore, StatedCoverage
from hpc.streaming.live import ADAPTERS
from hpc.streaming.task import StreamingTask
from hpc.streaming.windows import cell_sums
from jobs.recipes import resolve
from tests.reference import streaming as plain
from tests.support import EXACT, ROOT, SMALL_FNO, assert_agree, cli, cli_json, convert, public, refused, tensors


def windows_of(store, trajectory=0, grid=(32, 64)):
    span = datastore.open(store).trajectories[trajectory]
    frames = datastore.open(store).read(span.start, span.stop)[:, :2, ::2, ::2][..., : grid[0], : grid[1]]
    return list(np.ascontiguousarray(frames.transpose(0, 2, 3, 1)).reshape(-1, 20, *grid, 2))


def reference_fno(heads=("fc2",)):
    torch.manual_seed(0)
    net = plain.PlainFNO(4, (2, 3, 5), heads)
    for name, tensor in net.state_dict().items():
        if "weights" in name:
            tensor.copy_(torch.randn_like(tensor) / 3)
        elif "bns" in name and tensor.ndim:
            tensor += 0.5 * torch.rand_like(tensor)
    return net.eval()


def test_the_official_scores():
    case = public("score_case")
    expected, found = (
        json.loads((case / "expected.json").read_text()),
        cli_json("score", case / "predictions.npz", case / "targets.npz"),
    )
    forecast, truth = (
        np.load(case / "predictions.npz")["prediction"][..., :2],
        np.load(case / "targets.npz")["target"][..., :2],
    )
    found["sps_without_bounds"] = scores.from_sums(
        [scores.window_sums(f, None, t, Scoring()) for f, t in zip(forecast, truth, strict=True)]
    )["sps"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "no array named target" in refused("score", case / "predictions.npz", case / "predictions.npz")


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_match_their_plain_form(seed):
    forecast, truth = 0.02 * np.random.default_rng(seed).standard_normal((2, 3, 20, 32, 64, 2)) + 0.1
    truth[truth < 0.07] = 0
    sums = [scores.window_sums(f, (f - 0.01, f + 0.02), t, Scoring()) for f, t in zip(forecast, truth, strict=True)]
    expected = plain.official_scores(forecast, forecast - 0.01, forecast + 0.02, truth)
    assert {key: scores.from_sums(sums)[key] for key in expected} == pytest.approx(expected)


def test_final_and_invalid_forecasts():
    e033 = {"rel_l2": 93.614317, "tke": 77.141376, "mvpe": 93.391126, "time": 88.185671, "sps": 32.109079}
    assert scores.final(e033) == pytest.approx(77.615784, abs=1e-4)
    truth = np.random.default_rng(0).random((4, 8, 8, 2))
    good = scores.window_sums(truth, (truth, truth), truth, Scoring())._replace(seconds=0.72896)
    assert [scores.from_sums([good])[key] for key in ("rel_l2", "sps", "time")] == pytest.approx([100, 100, 50])
    for forecast, bounds in ((truth * np.nan, None), (truth, (truth + 1, truth))):
        assert scores.from_sums([good, scores.window_sums(forecast, bounds, truth, Scoring())])["final"] == 0


FORMS = {
    "bare": lambda state: state,
    "model_state_dict": lambda state: {
        "model_state_dict": {f"module.{key}": t for key, t in state.items()},
        "epoch": 3,
    },
    "state_dict": lambda state: {"state_dict": state},
    "state_fp16": lambda state: {
        "state_fp16": {key: (torch.view_as_real(t) if t.is_complex() else t).half() for key, t in state.items()},
        "complex_keys": [key for key, t in state.items() if t.is_complex()],
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", [("fc2",), ("fc_mean", "fc_fluct")])
def test_an_imported_fno_with_e033_equals_the_plain_form(wake, tmp_path, form, heads):
    net, windows = reference_fno(heads), windows_of(wake, grid=(9, 13))
    torch.save(FORMS[form](net.state_dict()), tmp_path / "fno.pt")
    import_checkpoint(tmp_path / "fno.pt", tmp_path / "run", None, None)
    stream = hpc.load(tmp_path / "run", precision="fp32").stream()
    for window, expected in zip(windows, plain.e033(net, ORGANISERS, windows), strict=True):
        np.testing.assert_allclose(np.stack(stream.step(window)), expected, atol=2e-3 if form == "state_fp16" else 2e-6)


def test_two_heads_from_one_and_training_match_the_plain_form(wake, tmp_path):
    net = reference_fno().train()
    torch.save(net.state_dict() | {"extra.weight": torch.ones(1)}, tmp_path / "odd.pt")
    assert "net.extra.weight has no place" in refused("import", tmp_path / "odd.pt", "--out", tmp_path / "odd")
    torch.save(net.state_dict(), tmp_path / "fno.pt")
    import_checkpoint(tmp_path / "fno.pt", tmp_path / "run", None, None)
    one = hpc.load(tmp_path / "run").train().requires_grad_()
    task = StreamingTask(resolve("streaming/e033", ["model.width=4", "model.modes=[2,3,5]"]), datastore.open(wake))
    two, x = task.create(FirstStart()), torch.randn(2, 20, 8, 10, 3)
    two.load_state_dict(task.inherit(two, one.state_dict()))
    outputs = [net(x), *(model.net(x.movedim(-1, 1)).movedim(1, -1) for model in (one, two))]
    for output, model in zip(outputs[1:], (one, two), strict=True):
        torch.testing.assert_close(output, outputs[0])
        pairs = ((outputs[0], net.fc0.weight), (output, model.net.fc0.weight))
        torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), w, retain_graph=True) for y, w in pairs))


@pytest.fixture(scope="module", params=["fno", "compact"])
def model(request, wake):
    recipe = resolve("streaming/pretrain", SMALL_FNO) if request.param == "fno" else resolve("streaming/smoke")
    model = StreamingTask(recipe, datastore.open(wake)).create(FirstStart())
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape)
    return model


def replayed(stream, windows):
    stream.reset()
    return [torch.stack(stream.step(window)) for window in windows]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_no_future_and_no_other_trajectory_reaches_a_forecast(model, wake, adapter):
    stream, (ours, other) = model.stream(adapter=adapter), (windows_of(wake, i, (12, 16)) for i in (0, 1))
    alone, changed = replayed(stream, ours), replayed(stream, ours[:2] + other[2:])
    assert [torch.equal(a, b) for a, b in zip(alone, changed, strict=True)] == [True, True, False, False, False]
    assert all(map(torch.equal, alone, replayed(stream, ours)))
    assert torch.equal(alone[-1], replayed(model.stream(adapter="none"), ours)[-1]) == (adapter == "none")


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_bad_windows_get_valid_bounds_and_poison_nothing(model, wake, adapter):
    stream, good = model.stream(adapter=adapter), windows_of(wake, 0, (12, 16))
    holed, later = good[0].copy(), []
    holed[3, 4, 5, 1] = np.inf
    for bad in (holed, 0 * good[0], np.full_like(holed, 0.3), np.full_like(holed, np.nan)):
        outputs = replayed(stream, [bad, *good[:2], bad, *good[3:]])
        assert stream.bad_windows == 2 and all(x.isfinite().all() and (x[1] <= x[2]).all() for x in outputs)
        later.append(outputs[-1])
    assert all(torch.equal(x, later[0]) for x in later)


def test_a_stream_never_computes_in_tf32(model, wake):
    stream, seen = model.stream(adapter="whole_model"), set()
    weight = next(stream._predictor.last_layer().parameters())
    weight.register_hook(lambda _: seen.add(torch.backends.cudnn.conv.fp32_precision))
    with torch.backends.cudnn.flags(allow_tf32=True):
        for window in windows_of(wake, 0, (12, 16))[:2]:
            stream.step(window)
    assert seen == {"ieee"}


def test_a_graph_is_captured_on_a_stream_of_the_current_gpu(monkeypatch):
    cuda = MagicMock()
    monkeypatch.setattr(live, "torch", SimpleNamespace(cuda=cuda))
    live._Graphed(lambda x: [x], torch.zeros(1))
    cuda.graph.assert_called_once_with(cuda.CUDAGraph(), stream=cuda.Stream())


def intervals_on_noise(errors, noise, windows=20):
    """The last half-widths around a perfect forecast, and the share of values that each window's intervals held."""
    torch.manual_seed(0)
    level, held = torch.ones(20, 16, 16, 2), []
    for index in range(windows):
        half_width, error = errors.half_width(level, cell_sums(level + noise(index))), noise(index + 1)
        errors.learn(level + error)
        held.append((error.abs() <= half_width).float().mean().item())
    return half_width, held


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "growing"])
def test_intervals_hold_the_stated_share(coverage, kind):
    noise = {
        "gaussian": lambda _: 0.01 * torch.randn(20, 16, 16, 2),
        "heavy tails": lambda _: 0.01 * torch.distributions.StudentT(2.5).sample((20, 16, 16, 2)),
        "growing": lambda index: 0.01 * (1 + index / 10) * torch.randn(20, 16, 16, 2),
    }[kind]
    held = intervals_on_noise(StatedCoverage(coverage, torch.device("cpu")), noise)[1]
    assert np.mean(held[2:]) == pytest.approx(coverage, abs=min(0.02, (1 - coverage) / 2))


def test_calibrated_intervals_find_the_best_width():
    """On pure noise around a perfect forecast, the best half-width is known."""
    sizes = torch.tensor([0.002, 0.03])
    found = intervals_on_noise(BestScore(torch.full((2,), 0.05)), lambda _: sizes * torch.randn(20, 16, 16, 2))[0]
    h = np.linspace(1e-4, 0.1, 2000)[:, None]
    best = h[((2 * norm.cdf(h / sizes.numpy()) - 1) * np.exp(-2 * h / 0.05)).argmax(0), 0]
    np.testing.assert_allclose(found.mean((0, 1, 2)), best, rtol=0.1)


def test_a_blend_finds_each_leads_weights():
    torch.manual_seed(0)
    blend, weights = Blend(torch.tensor([1.0, 0])), torch.randn(2, 5, 1, 1, 1)
    for _ in range(30):
        base, moving, steady = torch.randn(8, 8, 2), torch.randn(5, 8, 8, 2), torch.randn(8, 8, 2)
        found, truth = blend(base, moving, steady), base + weights[0] * moving + weights[1] * steady
        blend.learn(truth, torch.ones_like(truth))
    torch.testing.assert_close(found, truth, atol=0.1, rtol=0)


@pytest.fixture(scope="module")
def trained(wake, tmp_path_factory):
    out = tmp_path_factory.mktemp("streaming")
    cli("train", "streaming/smoke", "--store", wake, "--out", out, *EXACT)
    return out


def test_ranks_agree(trained, wake, tmp_path):
    cli("train", "streaming/smoke", "--store", wake, "--out", tmp_path, *EXACT, "--nproc", 2)
    assert_agree(tmp_path, trained)


def test_short_and_blank_trajectories_are_reported(trained, wake, tmp_path):
    frames = datastore.open(wake).read(0, 100)
    frames[40:60] = 0
    for name, part in (("100_0", frames), ("200_0", frames[:39])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["u"], file["v"], file["p"] = part[:, 0], part[:, 1], part[:, 0]
    store = convert(tmp_path, tmp_path / "s", dt=0.02, spacing=[0.0017])
    result = cli_json("replay", trained, "--store", store.path, "--trajectories", "aoa=0", "--out", tmp_path / "out")
    assert "200_0 is not scored" in result["notes"][0] and [row["labels"]["forecast"] for row in result["rows"]][
        1:
    ] == ["window mean", "repeated window"]
    assert [result["rows"][0]["values"][key] for key in ("bad_inputs", "blank_targets")] == [1, 1]


def test_exported_modules_stand_alone():
    allowed = {"torch", "numpy", *sys.stdlib_module_names}
    for module in MODULES:
        for node in ast.walk(ast.parse((ROOT / "hpc" / module).read_text(), feature_version=(3, 10))):
            names = (
                [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else [node.module]
                if isinstance(node, ast.ImportFrom) and not node.level
                else []
            )
            assert {name.split(".")[0] for name in names} <= allowed, module


DRIVER = """
import sys, runpy, numpy as np
sys.modules["hpc"] = sys.modules["datastore"] = None
model = runpy.run_path("submission/submission.py")["get_ttt_model"]("submission", "cpu")
drive = runpy.run_path(sys.argv[1])["as_the_harness"]
np.save("out.npy", list(drive(model, np.load("constants.npy").tolist(), np.load("windows.npy"))))
"""


def scores_of_submission(folder, windows, python=sys.executable):
    np.save(folder / "windows.npy", windows[:-1])
    np.save(folder / "constants.npy", ORGANISERS)
    subprocess.run([python, "-c", DRIVER, plain.__file__], cwd=folder, check=True)
    return scores.from_sums(
        [
            scores.window_sums(out[0], out[1:], truth, Scoring())
            for out, truth in zip(np.load(folder / "out.npy"), windows[1:], strict=True)
        ]
    )


def test_a_submission_scores_as_replay_does(trained, wake, tmp_path):
    cli("export", trained, "--submission", tmp_path / "submission")
    assert (tmp_path / "submission" / "submission.py").read_bytes().isascii()
    assert not np.allclose(tensors(trained)["statistics"], ORGANISERS, rtol=0.1)
    found, expected = (
        scores_of_submission(tmp_path, windows_of(wake, 2)),
        cli_json("replay", trained, "--trajectories", "index=2"),
    )
    assert found == pytest.approx({key: expected["rows"][0]["values"][key] for key in found}, abs=0.01)


def test_the_streaming_pipeline(wake, simulate, tmp_path):
    clean = simulate("wake", re=[6300], aoa=[10], frames=60, piv=False)
    settings = (
        f"simulated={clean.path}",
        f"measured={wake}",
        "adapters=calibrated",
        "parts=2",
        f"set={' '.join(SMALL_FNO)} train.steps=3",
    )
    cli("submit", "--cluster", "local", "--dir", tmp_path, "--wait", "streaming", *settings)
    assert clean.channels == ["u", "v", "p"] and (tmp_path / "report.html").read_text().count("data:image/png") == 5
    assert "Loaded all" in (tmp_path / "finetuned" / "train.log").read_text()


def test_the_wake_looks_like_piv(wake):
    store = datastore.open(wake)
    u = store.read(0, 100)[:, 0]
    masked, stream = u == 0, 1.4e-5 * store.meta.trajectories[0].parameters["re"]
    flickering = masked & ~masked.all(0)
    assert 0.02 < masked.all(0).mean() < 0.06 < masked.mean() < 0.12 and 0.9 < masked[1:][flickering[:-1]].mean() < 0.99
    assert u[:, -4:, :8].mean() == pytest.approx(stream, rel=0.15) and u[:, 20:34, 70:80].mean() < 0.9 * stream
