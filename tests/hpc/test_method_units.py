"""Every streaming and VTV-FM recipe, at a tiny size, on the same data in other units; and data with missing values."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import datastore
import hpc
from datastore.convert import writer
from datastore.convert.computed import Computed
from datastore.convert.source import Layout
from datastore.format.metadata import Channel
from hpc.streaming import scores
from hpc.streaming.config import Scoring
from hpc.streaming.data import OFFICIAL_SIGMA
from hpc.streaming.live import ADAPTERS
from hpc.streaming.symmetry import is_symmetric
from tests.commands import refusal, run, run_json
from tests.support import ROOT

BRIEF = ["engine.precision=fp32", "engine.device=cpu", "train.steps=4", "train.batch=4", "train.warmup=0"]
BRIEF += ["train.validate_every=0"]
SMALL_STREAM = ["model.width=8", "model.window=4", "model.modes=[2,2,2]", "model.hidden=8", "data.stride=1"]
SMALL_GENERATOR = ["model.width=8", "model.multipliers=[1,1]", "model.blocks=1", "model.groups=2", "model.attention=[]"]
SMALL_GENERATOR += ["evaluate.fid_network=null", "evaluate.steps=3", "evaluate.samples=8", "evaluate.draws=1"]


def recipes(method):
    return sorted(f"{method}/{file.stem}" for file in (ROOT / "configs" / method).glob("*.yaml"))


def stored(path, kind, values, channels, length=1.0, time=1.0, **described):
    """A store of (frame, channel, *space), with a cell `length` long and a frame `time` long."""
    space = values.shape[2:]
    layout = Layout("test", kind, len(values), channels, space, spacing=[length] * len(space) or None, **described)
    if kind == "runs":
        layout.time, layout.dt = time * np.arange(len(values)), time
    writer.write(Computed("test", layout, lambda: iter(values.astype("f4"))), path)
    return path


def flow(frames=120, seed=0):
    """Smooth fluctuations about a mean shear: (frame, u and v, y, x)."""
    noise = np.random.default_rng(seed).standard_normal((frames, 2, 10, 12))
    swing = gaussian_filter(noise, (1.5, 0, 1, 1))
    swing /= swing.std()
    swing[:, 0] += np.linspace(1, 4, 10)[:, None]
    return swing


def other_units(seed, channels):
    """For each channel a factor from 1e-6 to 1e6 and a shift of up to 30 times that; then a length and a time."""
    random = np.random.default_rng(seed)
    scale = 10 ** random.uniform(-6, 6, channels)
    return scale, scale * random.uniform(-30, 30, channels), *10 ** random.uniform(-3, 3, 2)


def streamed(weights, values, **settings):
    """(window, forecast or bound, time, row, column, 2) for the last six windows of (frame, 2, y, x)."""
    stream = hpc.load(weights).stream(**settings)
    return np.array([np.stack(stream.step(w)) for w in np.moveaxis(values[-24:], 1, -1).reshape(6, 4, 10, 12, 2)])


def first_row(*command):
    return run_json(*command)["rows"][0]["values"]


@pytest.mark.parametrize("masked_zeros", [False, True])
@pytest.mark.parametrize(("seed", "recipe"), list(enumerate(recipes("streaming"))))
def test_a_streaming_forecast_does_not_depend_on_units(tmp_path, seed, recipe, masked_zeros):
    """Two things are defined on physical values, and allow only a change of unit that u and v share.

    One is the FNO's published loss, |error|²/|target|² over both. The other is RealPDE's mask of exact zeros, which
    the forecast is asked to match. The official scores are such ratios too, so only VRMSE survives a shift.
    """
    values, (scale, shift, length, time) = flow(), other_units(seed, 2)
    if masked_zeros:
        values[..., 4:6, 3:5] = 0
    physical = masked_zeros or recipe not in ("streaming/default", "streaming/smoke")
    if physical:
        scale, shift = scale[[0, 0]], np.zeros(2)
    outputs, rows = [], []
    for name, (a, b, *grid) in {"own": (np.ones(2), np.zeros(2), 1, 1), "other": (scale, shift, length, time)}.items():
        moved, out = values * a[:, None, None] + b[:, None, None], tmp_path / f"{name}-run"
        store = stored(tmp_path / name, "runs", moved, ["u", "v"], *grid)
        run("train", recipe, "--store", store, "--out", out, *BRIEF, *SMALL_STREAM, "train.needs_init=false")
        adapters = ADAPTERS if recipe in ("streaming/default", "streaming/e033") else ["calibrated"]
        settings = [{"adapter": adapter, "blend": True, "rescale": 0.65, "coverage": 0.8} for adapter in adapters]
        outputs.append([(streamed(out, moved, **chosen) - b) / a for chosen in [{}, *settings]])
        rows.append(first_row("replay", out))
    for own, other in zip(*outputs, strict=True):
        np.testing.assert_allclose(other[:, 0], own[:, 0], atol=2e-3)
        assert np.abs(other - own).mean() < 2e-3  # a half-width may fall into the next bin of a histogram
    for score in ("vrmse", "coverage", *(("rel_l2", "tke", "mvpe", "sps") if physical else ())):
        slack = {"coverage": 1e-3, "sps": 0.05}.get(score, 0)  # for a value or two at the very end of an interval
        assert rows[1][score] == pytest.approx(rows[0][score], rel=2e-3, abs=slack), score


@pytest.mark.parametrize(("seed", "recipe"), list(enumerate(recipes("vtvfm"))))
def test_samples_do_not_depend_on_units(tmp_path, seed, recipe):
    """A tangent is a rate of change, so it follows the snapshot's unit over that of time, and has no offset.

    W2 is a distance in the columns' own units, so `sliced_w2` is what stays. Pixels have only one unit, so the
    recipes for images are tried on fields.
    """
    if recipe == "vtvfm/toy":
        kind, channels, values = "points", ["a", "b", "c"], np.random.default_rng(0).standard_normal((200, 3)) ** 3
    else:
        kind, channels, values = "snapshots", ["w", "p" if "cifar" in recipe else "tangent"], flow()
    scale, shift, length, time = other_units(seed, len(channels))
    if "tangent" in channels:
        scale[1], shift[1] = scale[0] / time, 0
    periods, samples, rows = [None, 12][: values.ndim - 2], [], []
    for name, (a, b, *grid) in {"own": (scale**0, 0 * shift, 1, 1), "other": (scale, shift, length, time)}.items():
        a, b = (x.reshape(-1, *[1] * (values.ndim - 2)) for x in (a, b))
        store, out = (
            stored(tmp_path / name, kind, values * a + b, channels, *grid, periods=periods),
            tmp_path / f"{name}-run",
        )
        run("train", recipe, "--store", store, "--out", out, *BRIEF, *SMALL_GENERATOR, "data.flip=false")
        drawn = hpc.load(out).sample(8)
        samples.append((drawn - b[: drawn.shape[1]]) / a[: drawn.shape[1]])
        rows.append({key: x for key, x in first_row("evaluate", out).items() if key not in ("w2", "w2_over_floor")})
    np.testing.assert_allclose(*samples, atol=2e-3)
    assert len(rows[0]) > 1 and rows[1] == pytest.approx(rows[0], rel=2e-3, abs=1e-5)


def with_gaps(values):
    """A body that is always missing, a tenth of the other vectors, one lone component, and a whole frame."""
    gaps = np.where(np.random.default_rng(1).random(values[:, :1].shape) < 0.1, np.nan, values)
    gaps[..., 4:6, 3:5] = gaps[-9] = gaps[-14, 1, 0, 0] = np.nan
    return gaps


@pytest.mark.parametrize("recipe", ["streaming/smoke", "streaming/pretrain"])
def test_missing_values_are_masked_not_taken_for_zeros(tmp_path, recipe):
    values, out = flow() + 50, tmp_path / "run"
    described = {f"U{axis}": Channel(name=f"U{axis}", role="vector", group="U", axis=axis) for axis in "yx"}
    fields = np.concatenate([values[:, :1], with_gaps(values)[:, ::-1]], 1)
    store = stored(tmp_path / "store", "runs", fields, ["T", "Uy", "Ux"], masked=True, described=described)
    run("train", recipe, "--store", store, "--out", out, *BRIEF, *SMALL_STREAM, "train.validate_every=4")
    assert hpc.load(out).data.channels == ["Ux", "Uy"]
    outside = ~np.isnan(with_gaps(values)).all(0)[0]
    for adapter in ADAPTERS:
        settings = {"adapter": adapter, "blend": True, "rescale": 0.65}
        whole, gapped = (streamed(out, x, **settings) for x in (values, with_gaps(values)))
        assert np.isfinite(gapped).all() and np.abs(gapped - whole)[..., outside, :].mean() < 0.5, adapter
    result = run_json("replay", out, "coverage=0.9", "--split", "all")
    assert all(0.2 < row["values"]["vrmse"] < 2 for row in result["rows"])
    model = result["rows"][0]["values"]
    assert model["bad_inputs"] == 0 and model["coverage"] == pytest.approx(0.9, abs=0.03)
    run("report", out)


def test_a_missing_cell_counts_in_no_score():
    truth, forecast = (np.moveaxis(flow(20, seed), 1, -1) for seed in (0, 1))
    scoring, gapped = Scoring(probe_rows=[1, 2], probe_columns=[3, 5]), truth.copy()
    gapped[:, :, 8:] = gapped[15:] = np.nan
    cut = scores.window_sums(forecast[:15, :, :8], None, truth[:15, :, :8], scoring)
    assert scores.window_sums(forecast, None, gapped, scoring) == pytest.approx(cut)
    vrmse = np.sqrt(np.square(forecast - truth)[:15, :, :8].mean((1, 2)) / truth[:15, :, :8].var((1, 2), ddof=1))
    assert scores.from_sums([cut])["vrmse"] == pytest.approx(vrmse.mean())


def test_stores_that_a_method_cannot_take_are_refused_by_name(tmp_path):
    masked = stored(tmp_path / "masked", "snapshots", with_gaps(flow()), ["a", "b"], masked=True)
    scalars = stored(tmp_path / "scalars", "runs", flow(), ["a", "b"])
    assert f"{masked} is masked" in refusal("train", "vtvfm/smoke", "--store", masked, "--out", tmp_path / "a")
    assert "no vector" in refusal("train", "streaming/smoke", "--store", scalars, "--out", tmp_path / "b")


def test_realpdes_data_keeps_the_official_constants(wake, tmp_path):
    run("train", "streaming/smoke", "--store", wake, "--out", tmp_path / "first", *BRIEF)
    first = hpc.load(tmp_path / "first")
    assert list(first.stream().settings.sigma) == [OFFICIAL_SIGMA] * 2 and not first.fitted.standardised
    assert list(first.stream(sigma=0.3).settings.sigma) == [0.3] * 2


def test_allow_mismatch_scales_the_network_to_the_new_store(tmp_path):
    own = stored(tmp_path / "own", "runs", flow(), ["u", "v"])
    other = stored(tmp_path / "other", "runs", 500 * flow() + 70, ["u", "v"], length=9.0)
    run("train", "streaming/smoke", "--store", own, "--out", tmp_path / "run", *BRIEF, *SMALL_STREAM)
    rows = [first_row("replay", tmp_path / "run", "--store", store, "--allow-mismatch") for store in (own, other)]
    assert all(rows[1][score] == pytest.approx(rows[0][score], rel=2e-3) for score in ("vrmse", "coverage"))
    assert datastore.open(other).statistics()[1].min() > 100


@pytest.mark.parametrize("seed", range(3))
def test_a_flow_is_symmetric_only_if_every_statistic_is(seed):
    noise = gaussian_filter(np.random.default_rng(seed).standard_normal((12, 20, 16, 24, 2)), (0, 1, 1, 1, 0))
    noise, y = noise / noise.std(), np.linspace(-1, 1, 16)[:, None, None]
    jet = noise + 5 * np.concatenate([1 - y**2, y], -1)
    drifting = np.stack([np.roll(noise[:, 0], frame, 1) for frame in range(20)], 1)
    lopsided = {
        "shear": jet + np.array([1, 0]) * y,
        "cross flow": jet + np.array([0, 1]),
        "spread": noise * (1.5 + y),
        "stress": noise + np.array([0, 0.7]) * noise[..., :1],
        "drift": drifting,
        "body": np.where(y > 0.7, 0, jet),
    }
    assert is_symmetric(torch.from_numpy(jet))
    assert [name for name, windows in lopsided.items() if is_symmetric(torch.from_numpy(windows))] == []
