method: vtvfm
description: CIFAR-10 at a size that trains on a CPU in minutes
model: {width: 32, multipliers: [1, 2, 2], blocks: 1, groups: 8, attention: []}
objective: {preset: acc}
data: {flip: true}
train: {steps: 1500, batch: 16, optimizer: adam, lr: 2e-3, warmup: 50, ema: 0.99, validate_every: 300}
evaluate: {sampler: multistep, steps: 20}
