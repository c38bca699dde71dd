method: vtvfm
description: CIFAR-10 at the paper's size (400,000 steps of 256)
model: {width: 192, multipliers: [1, 2, 2, 2], blocks: 2, groups: 32, attention: [16], head_channels: 64, dropout: 0.1}
objective: {preset: full}
data: {flip: true}
train:
  steps: 400000
  batch: 256
  optimizer: adam
  lr: 2e-4
  schedule: constant
  warmup: 5000
  ema: 0.99995
  validate_every: 5000
  checkpoint_every: 5000
  log_every: 20
evaluate:
  sampler: verlet
  steps: 100
  fid_network: fid/inception-2015-12-05.pt
  fid_statistics: fid/cifar10_legacy_tensorflow_train_32.npz
