"""Other people's networks, in the form that `model.network` takes."""

from torch import Tensor, nn


class FNO(nn.Module):
    """neuraloperator's FNO, with frames folded into channels. `padding` is for grids that do not wrap."""

    def __init__(
        self, in_channels: int, out_channels: int, dims: int, modes: int, width: int, padding: float | None = None
    ) -> None:
        from neuralop.models import FNO as Theirs

        super().__init__()
        self.fno = Theirs((modes,) * dims, in_channels, out_channels, hidden_channels=width, domain_padding=padding)

    def forward(self, x: Tensor) -> Tensor:
        return self.fno(x)
