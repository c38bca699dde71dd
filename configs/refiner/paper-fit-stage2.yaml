extends: refiner/paper-fit
description: The second of FlowRefiner's two stages (50 epochs at K = 2, with --init)
train: {epochs: 50, needs_init: true}
