method: refiner
description: Our forecaster, a lean gated network that corrects the best prior that the store allows
model: {network: gated, width: 32, multipliers: [1, 2], blocks: 1, residual: true, periodic: true, prior: auto}
refine: {levels: 0}
data: {augment: true}
train: {epochs: 50, batch: 1, lr: 4e-3, warmup: 20, weight_decay: 1e-5, ema: 0.995}
evaluate: {project: auto}
