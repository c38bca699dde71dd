method: refiner
description: A small residual refiner that trains on 2 cores in minutes
model: {width: 32, multipliers: [1, 2], blocks: 1, residual: true, periodic: true}
data: {augment: true}
train: {steps: 400, batch: 2, lr: 3e-3, warmup: 20, ema: 0.98}
evaluate: {project: auto}
