extends: streaming/default
description: A tiny streaming forecaster, to try a store or a cluster in seconds
model: {width: 8, multipliers: [1, 1]}
train: {steps: 20, batch: 4, warmup: 0, validate_every: 20}
