extends: streaming/pretrain
description: E033, which fine-tunes a pretrained FNO (--init) with two heads on all measured runs
model: {heads: 2}
data: {start_every: 20, all_runs: true}
train: {steps: 1800, lr: 3e-4, warmup: 0, needs_init: true}
engine: {precision: fp32}
evaluate: {adapter: e033}
