method: refiner
description: The paper's network, correcting a spectral solver in a periodic box. It was the first release's default
model: {width: 64, multipliers: [1, 2, 2, 4], blocks: 2, residual: true, periodic: true, prior: true}
refine: {levels: 0}
data: {augment: true}
train: {epochs: 50, batch: 1, lr: 2e-3, warmup: 20, weight_decay: 1e-5, ema: 0.995}
evaluate: {project: auto}
