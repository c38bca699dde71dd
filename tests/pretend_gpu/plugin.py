"""Installs the pretend GPU as pytest starts, since its C++ part must be loaded before torch is imported."""

import ctypes
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("hooks.cpp")
TORCH = Path(find_spec("torch").origin).parent
#: A CUDA build has hooks of its own, which cannot be replaced.
POSSIBLE = not (TORCH / "lib" / "libtorch_cuda.so").exists()


def compiled_hooks():
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {version('torch')}".encode()).hexdigest()[:12]
    library = SOURCE.parent / "__pycache__" / f"hooks-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        scratch = library.with_suffix(f".{os.getpid()}")
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include", SOURCE, *linking, "-o", scratch], check=True
        )
        scratch.replace(library)
    return library


if POSSIBLE:
    assert "torch" not in sys.modules
    ctypes.CDLL(str(compiled_hooks()))
    from tests.pretend_gpu import runtime

    runtime.install()
