description: Two moons -> VTV-FM -> every sampler's W2 -> report
stages:
  simulate: {command: "data simulate points {dir}/moons.zarr shape=moons"}
  train: {command: "train vtvfm/toy --store {dir}/moons.zarr --out {dir}/run"}
  evaluate: {command: "evaluate {dir}/run sampler=all draws=3", resources: {tasks_per_node: 2}}
  report: {command: "report {dir}/run"}
