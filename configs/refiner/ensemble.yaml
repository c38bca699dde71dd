extends: refiner/default
description: The default with noise among its inputs, trained on CRPS, so that its members keep the small scales
model: {noise: 4}
train: {loss: crps}
evaluate: {members: 8}
