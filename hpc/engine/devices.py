"""The choice of device and precision."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from datastore import InputError
from hpc.engine.placement import Placement, gpu_index
from hpc.nets.precision import without_tf32

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


def cuda_problem() -> str | None:
    """Why torch can use no GPU here, in its own words where it has any; or None if it can."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return " ".join(str(error).split())
    return str(caught[0].message) if caught else "torch sees no GPU"


def choose_device(wanted: str | int | torch.device = "auto", placement: Placement | None = None) -> torch.device:
    """The device to compute on. With a `placement`, a GPU is this rank's own, and becomes the process's current one."""
    try:
        asked = None if wanted == "auto" else torch.device(f"cuda:{wanted}" if isinstance(wanted, int) else wanted)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{wanted!r} is not a device. Write auto, cpu, cuda or cuda:N.") from error
    if asked and asked.type == "cpu":
        return torch.device("cpu")
    if asked and asked.type != "cuda":
        raise InputError(f"Eddyline computes on a CPU or with CUDA, not on {asked}")
    if problem := cuda_problem():
        if asked:
            raise InputError(f"the device {asked} was asked for, but {problem}")
        if placement and placement.gpus_allocated:
            raise InputError(
                f"this job was given GPUs, but torch cannot use them: {problem}. Set engine.device=cpu to run on the "
                "CPU all the same."
            )
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if asked and asked.index is not None:
        if asked.index >= visible:
            raise InputError(f"the device {asked} was asked for, but torch sees {visible} GPU(s)")
        return asked
    if placement is None:
        return torch.device("cuda", torch.cuda.current_device())
    device = torch.device("cuda", gpu_index(placement.local_rank, visible))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


def native_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16, without which it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8  # Ampere and later
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def choose_dtype(wanted: str | torch.dtype, device: torch.device) -> torch.dtype:
    """The type that convolutions and matrix products run in. Weights are always float32."""
    if wanted == "auto":
        dtype = torch.bfloat16 if native_bf16(device) else torch.float32
    elif (name := str(wanted).removeprefix("torch.")) in _DTYPES:
        dtype = _DTYPES[name]
    else:
        raise InputError(f"{wanted!r} is not a precision. Choose from auto, {', '.join(_DTYPES)}.")
    if device.type == "cuda" and dtype == torch.bfloat16 and not native_bf16(device):
        raise InputError("engine.precision=bf16, but this GPU has no bf16. Use fp16 or auto.")
    return dtype


def true_float32(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Keeps a GPU from rounding to TF32 where float32 was asked for. A backward pass needs this too."""
    return without_tf32() if device.type == "cuda" and dtype == torch.float32 else nullcontext()


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """A forward pass in mixed precision with `dtype`, or in full float32."""
    mixed = dtype != torch.float32
    with torch.autocast(device.type, dtype if mixed else None, enabled=mixed), true_float32(device, dtype):
        yield
