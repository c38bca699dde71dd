method: streaming
description: The organisers' FNO, with one head, on simulated runs
model: {kind: fno, width: 64, modes: [4, 12, 16], layers: 4, hidden: 128, heads: 1}
data: {stride: 2}
train: {steps: 20000, batch: 4, optimizer: adam, lr: 1e-3, warmup: 20, clip: null, ema: 0}
evaluate: {adapter: none}
