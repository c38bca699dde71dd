extends: vtvfm/cifar10-cpu
description: PDE snapshots on a small grid, at a size that trains on a CPU in minutes
data: {flip: false}
train: {steps: 1000, validate_every: 250}
