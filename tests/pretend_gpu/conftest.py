import gc
import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def installed():
    plugin = sys.modules.get("tests.pretend_gpu.plugin")
    if plugin is None:
        pytest.skip("the pretend GPU's tests run by themselves, with -p tests.pretend_gpu.plugin")
    if not plugin.POSSIBLE:
        pytest.skip("the pretend GPU needs a CPU build of torch")


@pytest.fixture
def card():
    """The pretend GPU, with nothing counted yet."""
    from tests.pretend_gpu.device import card

    gc.collect()
    total, card.peak = card.total, card.live
    card.syncs.clear()
    yield card
    card.total, card.shapes_only = total, False
