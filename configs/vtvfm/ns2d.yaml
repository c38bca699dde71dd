description: Snapshots of 2D Navier-Stokes vorticity with their tangents (400,000 steps)
method: vtvfm
model: {width: 64, multipliers: [1, 2, 2, 2], blocks: 2, groups: 32, attention: [16]}
objective: {preset: full}
train:
  steps: 400000
  batch: 64
  optimizer: adam
  lr: 2e-4
  warmup: 2000
  ema: 0.9999
  validate_every: 5000
  checkpoint_every: 5000
  log_every: 20
evaluate: {sampler: heun, steps: 100}
