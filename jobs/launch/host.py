"""Leaves a script or a notebook as it was before a job ran in it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


@contextmanager
def environment(variables: Mapping[str, str] | None = None) -> Iterator[None]:
    """Runs a block with exactly these variables, or with the present ones, and then puts back what there was."""
    before = dict(os.environ)
    try:
        _replace_environment(before if variables is None else variables)
        yield
    finally:
        _replace_environment(before)


def _replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


@contextmanager
def unchanged() -> Iterator[None]:
    """Puts back the environment, and torch's threads, random state and cuDNN setting. It never imports torch."""
    with environment(), ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        else:
            stack.callback(_unseed)
        yield


def _unseed() -> None:
    """The host had not imported torch, so it will expect random numbers that no recipe's seed has fixed."""
    if torch := sys.modules.get("torch"):
        torch.seed()
