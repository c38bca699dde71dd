import os
import subprocess

import pytest


@pytest.fixture(autouse=True)
def on_the_test_cluster():
    """These tests pre-empt and cancel jobs, so they never run against a site's own Slurm."""
    if not os.environ.get("EDDYLINE_TEST_CLUSTER"):
        pytest.skip("run these with `make test-cluster`")
    yield
    for partition in ("main", "cpu"):  # a failed test must not leave its jobs to the next
        subprocess.run(["scancel", f"--partition={partition}"], check=True)
