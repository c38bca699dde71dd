method: streaming
description: Our compact forecaster, trained on the official errors, with calibrated intervals
model: {kind: compact, width: 48, multipliers: [1, 1, 2]}
data: {stride: 2, augment: true}
train: {steps: 3000, batch: 8, lr: 2e-3, warmup: 30, weight_decay: 0.01, ema: 0.99}
evaluate: {adapter: calibrated, blend: false, rescale: 0}
