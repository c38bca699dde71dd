"""Trains neuraloperator's FNO with a loss of our own on two ranks, and scores it: python own_network.py STORE RUN"""

import sys

import torch
from neuralop.models import FNO

import eddyline


class Operator(torch.nn.Module):
    """Eddyline builds a network as Net(in_channels, out_channels, dims, **options)."""

    def __init__(self, in_channels: int, out_channels: int, dims: int, modes: int = 8, width: int = 16) -> None:
        super().__init__()
        self.fno = FNO((modes,) * dims, in_channels, out_channels, hidden_channels=width, n_layers=2)

    def forward(self, fields: torch.Tensor) -> torch.Tensor:
        """(batch, in_channels, *space) -> (batch, out_channels, *space)."""
        return self.fno(fields)


def sobolev(forecast: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The squared error of the values and of their differences along x, in standardised units."""
    error = forecast - truth
    return error.square().mean() + error.diff(dim=-1).square().mean()


if __name__ == "__main__":
    store, out = sys.argv[1:]
    overrides = {
        "model.network": "own_network:Operator",  # each rank imports this file
        "model.options": {"modes": 6},
        "model.prior": False,
        "train.loss": "own_network:sobolev",
        "train.steps": 100,
        "train.batch": 4,
    }
    run = eddyline.train("refiner/default", store, out, overrides=overrides, nproc=2)
    print(eddyline.evaluate(run, split="test").to_pandas()[["round", "forecast", "vrmse"]])
