"""The choice of device and precision."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from datastore import InputError
from hpc.engine.placement import gpu_index

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(wanted: str = "auto", local_rank: int = 0) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("engine.device=cuda, but torch sees no GPU here")
    device = torch.device("cuda", gpu_index(local_rank, torch.cuda.device_count()))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


def native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def choose_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """The type that convolutions and matrix products run in. Weights are always float32."""
    if wanted == "auto":
        return torch.bfloat16 if native_bf16(device) else torch.float32
    if device.type == "cuda":
        if wanted == "bf16" and not native_bf16(device):
            raise InputError("engine.precision=bf16, but this GPU has no bf16. Use fp16 or auto.")
        torch.backends.cudnn.allow_tf32 = wanted != "fp32"
    return _DTYPES[wanted]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)
