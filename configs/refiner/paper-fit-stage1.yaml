extends: refiner/paper-fit
description: The first of FlowRefiner's two stages (150 epochs at K = 0)
refine: {levels: 0}
train: {epochs: 150}
