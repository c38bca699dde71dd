"""The pretend GPU notices what it is there to notice."""

import pytest
import torch


def test_it_refuses_mixed_devices_and_counts_waits(card):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises((RuntimeError, TypeError)):
        x.numpy()
    y = x * torch.tensor(2.0) + torch.ones(3).to("cuda", non_blocking=True)
    assert y.is_cuda and not card.syncs
    assert y.sum().item() == 9 and y.tolist() == [3, 3, 3] and len(y[y > 0]) == 3
    assert card.syncs.total() == 3


@pytest.mark.parametrize("shapes_only", [False, True])
def test_it_counts_live_bytes_and_runs_out(card, shapes_only):
    card.shapes_only, before = shapes_only, card.live
    x = torch.ones(1024, device="cuda")
    half = (x + 1)[:512]
    assert card.live - before == 8192, "a view keeps all of its base"
    del half
    assert (card.live - before, card.peak - before) == (4096, 8192)
    card.total = card.live + 4095
    with pytest.raises(torch.OutOfMemoryError):
        x + 1


def test_it_follows_cudas_autocast_rules():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        narrow = x @ x
        assert narrow.dtype == torch.bfloat16 and narrow.exp().dtype == torch.float32  # the CPU's rules leave exp
