import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from tests.bench.measure import QUICK, SLOW

for module in sorted(Path(__file__).parent.glob("bench_*.py")):
    import_module(f"tests.bench.{module.stem}")

known, names = QUICK | SLOW, sys.argv[1:] or list(QUICK)
if unknown := set(names) - set(known):
    sys.exit(f"no benchmark named {', '.join(unknown)}; choose from {', '.join(known)}")
if len(names) > 1:  # a process each, so that none inherits another's memory or threads
    sys.exit(max(subprocess.run([sys.executable, "-m", "tests.bench", name]).returncode for name in names))
print(f"# {names[0]}", flush=True)
with tempfile.TemporaryDirectory(prefix="eddyline-bench-") as scratch:
    try:
        known[names[0]](Path(scratch))
    except pytest.skip.Exception as reason:
        print(f"skipped: {reason}")
