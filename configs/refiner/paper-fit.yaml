method: refiner
description: FlowRefiner on forced isotropic turbulence, trained jointly (200 epochs at K = 2)
model: {width: 64, multipliers: [1, 2, 2, 4], blocks: 2}
refine: {levels: 2, substeps: 2, schedule: fixed_range}
train:
  epochs: 200
  batch: 1
  optimizer: adamw
  lr: 1e-4
  min_lr: 1e-6
  weight_decay: 1e-5
  clip: 1.0
  ema: 0.995
  ema_warmup: false
  validate_every: epoch
data: {lead_in: 5}
evaluate: {rounds: 3}
