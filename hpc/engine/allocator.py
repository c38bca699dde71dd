"""Settings of the memory allocator for a process that Eddyline owns. A user's own process is left as it is."""

import ctypes
import os

# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune() -> None:
    """Spares a training step on a CPU most of its page faults. Call it before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then puts large tensors on huge pages
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        # glibc would return freed tensors to the kernel, and the next step would fault them in again.
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc would raise it to by itself
