"""Gaussian noise that is made on the device, and is the same on every device.

Each value is a hash of its position under a key, in torch's integer arithmetic. No generator has a state, so a sample's
noise does not depend on which rank makes it, or on what was made before.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpc.engine.randomness import generator

#: The multipliers of MurmurHash3's 32-bit finaliser, as signed numbers. Products wrap around.
_MULTIPLIERS = (0x85EBCA6B - (1 << 32), 0xC2B2AE35 - (1 << 32))
#: Values made at once: few enough for a CPU's cache, and on a GPU enough to hide the cost of launching kernels.
_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 24}
#: Positions are counted afresh, under new keys, in each block of this many values.
_BLOCK = 1 << 30


def normal(seed: int, purpose: str, place: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """Independent float32 values of mean 0 and variance 1, for one place, such as (step, slot)."""
    keys, chunk = generator(seed, purpose, *place), _CHUNK[device.type]
    values = torch.empty(math.prod(shape), device=device)
    for block in values.split(_BLOCK):
        first_key, second_key = keys.integers(-(1 << 31), 1 << 31, 2).tolist()
        for start in range(0, len(block), chunk):
            part = block[start : start + chunk]
            bits = torch.arange(start, start + len(part), dtype=torch.int32, device=device)
            _mix(_mix(bits.bitwise_xor_(first_key)).add_(second_key))
            # The top 24 bits, made odd, are spread evenly and symmetrically over the open interval (-1, 1).
            part.copy_(bits.bitwise_right_shift_(7).bitwise_or_(1)).mul_(2.0**-24).erfinv_().mul_(math.sqrt(2))
    return values.view(*shape)


def _mix(bits: Tensor) -> Tensor:
    """Scrambles int32 values in place, one to one."""
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        unsigned = (bits >> shift).bitwise_and_((1 << (32 - shift)) - 1)  # torch's shift copies the sign bit
        bits.bitwise_xor_(unsigned).mul_(multiplier)
    return bits
