extends: refiner/paper-fit
description: paper-fit for 8 GPUs. A deviation from the paper, whose batch of 1 cannot be shared
# The learning rate is scaled by sqrt(8), and the EMA spans as many samples as the paper's. Neither is tuned.
train: {batch: 8, lr: 2.8e-4, warmup: 50, ema: 0.96}
