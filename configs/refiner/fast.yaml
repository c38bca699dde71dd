extends: refiner/default
description: The default without a solver, for the cheapest forecasts
model: {prior: lagrangian}
