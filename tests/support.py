"""Helpers shared by the tests: real processes, and small sources."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import datastore
from datastore.convert import writer
from datastore.convert.readers import Files
from datastore.convert.selection import Options
from datastore.physics.spectral import SpectralGrid
from hpc.engine.run import Run, read_lines
from hpc.engine.weights import read_weights

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
#: The console script; or, from a checkout that is not installed, the module.
EDDYLINE = [str(BIN / "eddyline")] if (BIN / "eddyline").exists() else [sys.executable, "-m", "jobs"]
#: Plain SGD in float32 shows a wrongly scaled gradient, which Adam and clipping would hide.
EXACT = ["engine.precision=fp32", "engine.device=cpu", "train.optimizer=sgd", "train.clip=0", "train.lr=0.002"]
SMALL_FNO = ["model.width=4", "model.modes=[2,3,4]", "model.hidden=8"]


def public(name):
    """A file of public data that is not part of the repository; EDDYLINE_DATA names its folder."""
    path = Path(os.environ.get("EDDYLINE_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"the public data set {name} is not here; set EDDYLINE_DATA")
    return path


def real_cifar():
    pixels = np.concatenate(
        [np.asarray(Image.open(public(f"cifar10/cifar10_batch_{i}.png")).convert("RGB")) for i in range(4)]
    )
    labels = np.array(json.loads(public("cifar10/labels.json").read_text()))
    return pixels.reshape(-1, 32, 32, 3).transpose(0, 3, 1, 2), labels


def start(*arguments, program=EDDYLINE, env=None, **options):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
    command = [*map(str, program), *map(str, arguments)]
    return subprocess.Popen(
        command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def finish(process, status=0, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, f"exit {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def cli(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def refused(*arguments, **options):
    """The one-line message of a command that must exit 2."""
    lines = cli(*arguments, status=2, **options).stderr.strip().splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def until(condition, timeout=120, every=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(every)
    return value


def convert(sources, path, job=None, **options):
    sources = sources if isinstance(sources, list) else [sources]
    writer.write(Files(sources, Options(**options)), path, job)
    return datastore.open(path)


def solenoidal(frames, shape=(12, 16, 20), seed=0, spacing=None):
    """Smooth random divergence-free (u, v, w) and a scalar, as (frames, 4, z, y, x)."""
    box = SpectralGrid(shape, spacing)
    noise = torch.randn(frames, 4, *shape, generator=torch.Generator().manual_seed(seed))
    modes = box.forward(noise) * torch.exp(-box.k2 / (2 * box.shell_width) ** 2)
    modes[:, :3] = box.project(modes[:, :3])
    fields = box.inverse(modes)
    return (fields / fields.std()).numpy()


def save_cubes(folder, fields, times=None, save=np.save):
    folder.mkdir(parents=True, exist_ok=True)
    for t, frame in zip(9.96 + 0.01 * np.arange(len(fields)) if times is None else times, fields, strict=True):
        for name, cube in zip("uvwp", frame, strict=False):
            save(folder / f"{name}_{t:.3f}.npy", cube)
    return folder


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 4
    path.write_bytes(data)


def metrics(run):
    return read_lines(run / "metrics.jsonl")


def tensors(run, part="model", step=None):
    folder = Run(run)
    return read_weights(folder.checkpoint(step or folder.steps()[0]) / f"{part}.safetensors")


def assert_identical(a, b):
    for part in ("model", "ema", "optimizer"):
        ours, theirs = tensors(a, part), tensors(b, part)
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name], theirs[name]) for name in ours), part
    assert [(m["step"], m["loss"]) for m in metrics(a)] == [(m["step"], m["loss"]) for m in metrics(b)]


def assert_agree(a, b, tolerance=1e-5, weights=True):
    """Every step's loss and gradient norm, and the whole weight vector, within a relative tolerance."""
    assert [m["step"] for m in metrics(a)] == [m["step"] for m in metrics(b)] == list(range(1, len(metrics(a)) + 1))
    for key in ("loss", "grad_norm") if weights else ("loss",):
        np.testing.assert_allclose([m[key] for m in metrics(a)], [m[key] for m in metrics(b)], rtol=tolerance)
    if weights:
        ours, theirs = (torch.cat([t.flatten().double() for _, t in sorted(tensors(run).items())]) for run in (a, b))
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
