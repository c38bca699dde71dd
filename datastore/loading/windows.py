"""A store's time series as a torch Dataset, for anyone's training loop."""

import os

import torch
from torch.utils.data import Dataset

from datastore.common.errors import InputError
from datastore.format.store import Store


class WindowDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Every (past, future) window of a split: float32 (history, channel, *space) and (horizon, channel, *space).

        windows = WindowDataset("flow.zarr", "train", history=5, horizon=5)
        for past, future in DataLoader(windows, batch_size=8, shuffle=True, num_workers=4):
            ...

    A window never crosses the end of a trajectory or of the split. One starts at every `stride`-th frame. Values are in
    physical units, or with `standardise` are (x - mean) / std by the training split's statistics. Missing ones are NaN.
    It holds no open file and no cache, so it suits workers of any start method, and a `DistributedSampler`.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        split: str = "train",
        history: int = 5,
        horizon: int = 5,
        *,
        stride: int = 1,
        standardise: bool = False,
    ) -> None:
        self.store = store = Store(os.path.abspath(store.path if isinstance(store, Store) else store))
        self.history, self.horizon = history, horizon
        if min(history, horizon, stride) < 1:
            raise InputError(f"history, horizon and stride must be at least 1, not {history}, {horizon} and {stride}")
        if not store.meta.trajectories:
            raise InputError(f"{store.path} holds independent {store.kind}, not a time series, so it has no windows")
        #: Each window's first frame.
        self.starts = store.windows(split, history + horizon, stride)
        if not len(self.starts):
            longest = max(map(len, store.split(split)), default=0)
            raise InputError(
                f"a window takes {history + horizon} frames, but the longest run in the {split} split of {store.path} "
                f"has {longest}. Shorten the window, or change the splits with `eddyline data split`."
            )
        self._affine = None
        if standardise:
            mean, std = (values.reshape(-1, *[1] * len(store.space)) for values in store.statistics())
            self._affine = (mean, 1 / std)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = int(self.starts[index])
        frames = self.store.fields.read(start, start + self.history + self.horizon, affine=self._affine)
        window = torch.from_numpy(frames).float()
        return window[: self.history], window[self.history :]
