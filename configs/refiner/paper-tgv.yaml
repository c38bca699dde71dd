extends: refiner/paper-fit
description: FlowRefiner on the Taylor-Green vortex, trained jointly
data: {drop_last_layer: true}
evaluate: {rounds: 2}
