"""A store in a hand-written training loop: python own_loop.py STORE"""

import sys

import torch
from torch.utils.data import DataLoader

import eddyline

if __name__ == "__main__":
    store = eddyline.open(sys.argv[1])
    windows = eddyline.WindowDataset(store, "train", history=2, horizon=1)
    loader = DataLoader(windows, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)

    channels = len(store.channels)
    convolution = torch.nn.Conv3d if len(store.space) == 3 else torch.nn.Conv2d
    network = convolution(2 * channels, channels, 3, padding=1)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)

    for epoch in range(3):
        total = 0.0
        for past, future in loader:  # each (batch, time, channel, *space), in physical units
            loss = torch.nn.functional.mse_loss(network(past.flatten(1, 2)), future[:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")
