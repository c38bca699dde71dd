"""WindowDataset in a user's own DataLoader and DDP loop."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from datastore import InputError
from datastore.convert.source import Layout
from datastore.format.metadata import Trajectory
from datastore.loading import WindowDataset
from tests.datastore.stores import store_of
from tests.support import BIN, cli

VALUES = np.random.default_rng(0).standard_normal((20, 2, 5, 6)).astype("f4")
STARTS = [0, 1, 2, 3, 10, 11, 12, 13]

LOOP = """
import sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from datastore.loading import WindowDataset

dist.init_process_group("gloo")
windows = WindowDataset(sys.argv[1], "train", history=3, horizon=1)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(6, 2, 1))
for past, future in DataLoader(windows, batch_size=2, sampler=DistributedSampler(windows), num_workers=1):
    (model(past.flatten(1, 2)) - future[:, 0]).square().mean().backward()
if dist.get_rank() == 0:
    torch.save(model.module.weight.grad, sys.argv[2])
dist.destroy_process_group()
"""


def two_runs(path, **options):
    layout = Layout("test", "runs", 20, ["u", "v"], (5, 6), time=np.tile(np.arange(10.0), 2), dt=1.0)
    layout.trajectories = [Trajectory(start=0, stop=10), Trajectory(start=10, stop=20)]
    return store_of(path, VALUES, layout, shard_bytes=3 * VALUES[0].nbytes, **options)


@pytest.mark.parametrize(("method", "compress"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_give_every_window_of_the_split(tmp_path, method, compress):
    windows = WindowDataset(two_runs(tmp_path / "s", compress=compress), "train", history=3, horizon=1)
    assert windows[0][0].shape == (3, 2, 5, 6)  # so the parent has read before it starts its workers
    workers = 2 if method == "fork" else 1
    loader = DataLoader(windows, batch_size=3, num_workers=workers, multiprocessing_context=method, timeout=200)
    past, future = map(torch.cat, zip(*loader, strict=True))
    np.testing.assert_array_equal(past, [VALUES[start : start + 3] for start in STARTS])
    np.testing.assert_array_equal(future, [VALUES[start + 3 : start + 4] for start in STARTS])


def test_a_ddp_loop_on_two_ranks_gives_the_gradient_of_all_windows(tmp_path):
    store = two_runs(tmp_path / "s")
    (tmp_path / "loop.py").write_text(LOOP)
    torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2]
    cli(tmp_path / "loop.py", store.path, tmp_path / "gradient.pt", program=torchrun)
    torch.manual_seed(0)
    model, windows = torch.nn.Conv2d(6, 2, 1), torch.from_numpy(np.stack([VALUES[s : s + 4] for s in STARTS]))
    (2 * (model(windows[:, :3].flatten(1, 2)) - windows[:, 3]).square().mean()).backward()  # two batches on each rank
    torch.testing.assert_close(torch.load(tmp_path / "gradient.pt"), model.weight.grad)


def test_standardised_windows_and_windows_that_do_not_fit(tmp_path):
    store = two_runs(tmp_path / "s")
    mean, std = (values[:, None, None] for values in store.statistics())
    _, future = WindowDataset(str(store.path), "all", 2, 2, stride=4, standardise=True)[-1]
    np.testing.assert_allclose(future, (VALUES[16:18] - mean) / std, atol=1e-6)
    with pytest.raises(InputError, match=r"takes 10 frames, but the longest run in the train split .* has 7"):
        WindowDataset(store)
