import socket
import sys

import pytest

from tests.support import EXACT, ROOT, finish, start

RECIPE = "{method: 'tests.hpc.probe:METHOD', train: {steps: 20, batch: 7, validate_every: 5}}"


class Probe:
    """Starts the probe method as real ranks."""

    def __init__(self, folder, store):
        self.recipe, self.store = folder / "probe.yaml", store
        self.recipe.write_text(RECIPE)

    def start(self, out, *arguments, ranks=1, variables=lambda rank: {}):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        command = ["train", self.recipe, "--store", self.store, "--out", out, *EXACT, "train.lr=0.05", *arguments]
        program = [sys.executable, "-m", "tests.hpc.probe"]
        return [
            start(*command, program=program, env=env | {"RANK": str(rank)} | variables(rank), cwd=ROOT)
            for rank in range(ranks)
        ]

    def __call__(self, out, *arguments, ranks=1, status=0):
        """Trains, and returns what rank 0 wrote to standard error."""
        processes = self.start(out, *arguments, ranks=ranks)
        try:
            return [finish(process, status) for process in processes][0].stderr  # noqa: RUF015
        finally:
            for process in processes:
                process.kill()


@pytest.fixture(scope="session")
def probe(tmp_path_factory, turbulence):
    return Probe(tmp_path_factory.mktemp("probe"), turbulence)


@pytest.fixture(scope="session")
def serial(tmp_path_factory, probe):
    """The unbroken one-process run with the given overrides, trained once."""
    runs = {}

    def run(*arguments):
        if arguments not in runs:
            runs[arguments] = tmp_path_factory.mktemp("serial")
            probe(runs[arguments], *arguments)
        return runs[arguments]

    return run
