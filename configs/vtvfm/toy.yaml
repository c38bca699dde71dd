method: vtvfm
description: A point set, such as the seven 2D sets, in about a minute on a CPU
model: {width: 128, depth: 3}
# In a run this short, plain L_acc and a softer plan give the sharpest thin structure.
objective: {preset: acc}
bridge: {epsilon: 0.7}
train:
  steps: 14000
  batch: 256
  optimizer: adam
  lr: 1.5e-2
  warmup: 100
  ema: 0.998
  validate_every: 3500
  log_every: 20
  checkpoint_every: 10000
engine: {precision: fp32}
evaluate: {sampler: multistep, steps: 40}
