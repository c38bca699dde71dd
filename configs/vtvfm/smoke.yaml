method: vtvfm
description: A tiny VTV-FM for any point, image or snapshot store, to try it or a cluster in seconds
model: {width: 8, multipliers: [1, 1], blocks: 1, groups: 2, attention: [4], head_channels: 4}
objective: {probe_every: 4}
train: {steps: 20, batch: 8, lr: 1e-3, validate_every: 20}
evaluate: {steps: 4, samples: 32, draws: 2}
