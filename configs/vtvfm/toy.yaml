method: vtvfm
description: A point set, such as the seven 2D sets, in about a minute on a CPU
model: {width: 128, depth: 3}
objective: {preset: full}
train: {steps: 8000, batch: 256, optimizer: adam, lr: 3e-3, warmup: 100, ema: 0.998, validate_every: 2000, log_every: 20, checkpoint_every: 10000}
engine: {precision: fp32}
evaluate: {sampler: multistep, steps: 40}
