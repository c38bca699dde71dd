extends: refiner/paper-fit
description: paper-fit at the paper's large size
model: {width: 96}
