extends: refiner/paper-fit
description: paper-fit at the paper's small size
model: {width: 48}
