"""`make bench-gpu`: checks the CUDA paths, then times them. Without a GPU it rehearses on the CPU at a small size.

Each part is a process with a time limit, so one that fails or hangs costs only itself, and the whole ends within eight
minutes. Lines go to the terminal and to a file as they come.

    python -m tests.bench.gpu [PART...] [--out FILE]
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

TOTAL_SECONDS = 450
#: The parts of tests/bench/gpu_parts.py, the most telling first, each with the most seconds that it may take.
PARTS = {
    "doctor": 30,
    "agreement": 75,
    "paper_refiner": 100,
    "memory_plan": 70,
    "cifar": 70,
    "streaming_steps": 130,
    "default_refiner": 70,
    "ranks_and_deepspeed": 60,
    "compiled_refiner": 120,
}


def run_part(name, scratch, seconds, say):
    """Whether the part ended well, and in time."""
    command = [sys.executable, "-u", "-m", "tests.bench.gpu_parts", name, scratch]
    part = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)

    def end():
        with suppress(ProcessLookupError):
            os.killpg(part.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, end)
    timer.start()
    try:
        for line in part.stdout:
            say(line.rstrip())
        return part.wait() == 0
    finally:
        timer.cancel()
        end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("bench-gpu.txt"), help="the file that lines are added to")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    began, unfinished = time.monotonic(), []
    with arguments.out.open("a") as file, tempfile.TemporaryDirectory(prefix="eddyline-bench-") as scratch:

        def say(line):
            print(line, flush=True)
            print(line, file=file, flush=True)

        for name in arguments.parts or PARTS:
            started = time.monotonic()
            allowed = min(PARTS[name], began + TOTAL_SECONDS - started)
            say(f"\n# {name}, at {started - began:.0f} s")
            if allowed <= 0 or not run_part(name, scratch, allowed, say):
                unfinished.append(name)
                say(f"{name} {'RAN OUT OF TIME' if time.monotonic() - started >= allowed else 'FAILED'}")
        say(f"\nEnded after {time.monotonic() - began:.0f} s. Unfinished parts: {', '.join(unfinished) or 'none'}.")
    sys.exit(1 if unfinished else 0)


if __name__ == "__main__":
    main()
