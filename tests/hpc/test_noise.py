"""The noise that training makes on the device."""

import numpy as np
import pytest
import torch
from scipy import stats

from hpc.engine import noise

CPU = torch.device("cpu")


def drawn(seed=0, purpose="noise", place=(0, 0), shape=(64, 64, 64)):
    return noise.normal(seed, purpose, place, shape, CPU).double().numpy()


@pytest.mark.parametrize("seed", range(3))
def test_it_is_gaussian_and_white(seed):
    values = drawn(seed)
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-3 and 4 < np.abs(values).max() < 6
    # White noise has an exponential distribution of power over its modes, with none that stands out.
    power = np.abs(np.fft.rfftn(values, norm="ortho")[..., 1:-1].ravel()) ** 2
    assert stats.kstest(power, "expon").pvalue > 1e-3 and power.max() < np.log(power.size) + 7


def test_each_key_has_a_stream_of_its_own():
    streams = [drawn(), drawn(seed=1), drawn(purpose="other"), drawn(place=(0, 1)), drawn(place=(1, 0))]
    correlations = np.corrcoef([stream.ravel() for stream in streams]) - np.eye(len(streams))
    assert np.abs(correlations).max() < 4 / np.sqrt(streams[0].size)
    assert np.array_equal(drawn(), streams[0])


def test_it_does_not_depend_on_how_it_is_cut(monkeypatch):
    whole = drawn(shape=(3, 1001))
    monkeypatch.setitem(noise._CHUNK, "cpu", 77)
    assert np.array_equal(drawn(shape=(3, 1001)), whole)
