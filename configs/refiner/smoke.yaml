method: refiner
description: A tiny refiner, to try a store or a cluster in seconds
model: {width: 8, multipliers: [1, 2], blocks: 1}
data: {crop: 16}
train: {steps: 20, batch: 4, lr: 1e-3}
