"""No command replaces what it reads."""

import shutil

import numpy as np
import pytest

import datastore
from tests.commands import refusal, run


@pytest.mark.parametrize("named", [True, False], ids=["by --store", "as the run's own"])
def test_a_forecast_never_replaces_the_store_that_it_reads(cubes, tmp_path, named):
    store = shutil.copytree(cubes, tmp_path / "store")
    run("train", "refiner/smoke", "--store", store, "--out", tmp_path / "run", "train.steps=1")
    (tmp_path / "link").symlink_to(store)
    source = ["--store", tmp_path / "link"] if named else []
    assert "also an input" in refusal(
        "forecast", tmp_path / "run", *source, "--steps", 2, "--out", store, "--overwrite"
    )
    np.testing.assert_array_equal(datastore.open(store).read(), datastore.open(cubes).read())
