"""`torch.cuda` for the pretend GPU."""

import contextlib
from types import SimpleNamespace

import torch
import torch._dynamo  # optimisers import it, and it must not find the pretend GPU and ask for a compiler

from tests.pretend_gpu.device import Factories, card


class Graph:
    """Checks that nothing waits for the device while it is captured. A replay computes nothing."""

    def replay(self):
        pass


@contextlib.contextmanager
def capture(graph, **options):
    card.capturing = True
    try:
        yield
    finally:
        card.capturing = False


def stream(*args, **options):
    return SimpleNamespace(wait_stream=nothing, synchronize=nothing)


def nothing(*args, **options):
    pass


def properties(device=None):
    return SimpleNamespace(name="pretend GPU", uuid="pretend", total_memory=card.total, major=9, minor=0)


def reset_peak(device=None):
    card.peak = card.live


def install():
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=properties,
        get_device_name=lambda device=None: properties().name,
        memory_allocated=lambda device=None: card.live,
        max_memory_allocated=lambda device=None: card.peak,
        reset_peak_memory_stats=reset_peak,
        synchronize=lambda device=None: card.sync("synchronize"),
        # The CPU's generator makes its random numbers.
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        is_current_stream_capturing=lambda: card.capturing,
        CUDAGraph=Graph,
        graph=capture,
        Stream=stream,
        current_stream=stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_rng_state"), nothing),
    )
    torch.accelerator.is_available = lambda: False
    # There is no pinned memory. Threads other than the main one ask for it too, and the mode below is not on for them.
    torch.Tensor.pin_memory = torch.Tensor.clone
    empty_like = torch.empty_like
    torch.empty_like = lambda tensor, pin_memory=False, **options: empty_like(tensor, **options)
    # As on a GPU, torch.tensor(..., device="cuda") then copies from the host, and Module.to makes parameters there.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    # oneDNN is wrong on thin grids, and Eddyline steers clear of that only where it believes itself on a CPU.
    torch.backends.mkldnn.enabled = False
    Factories().__enter__()
