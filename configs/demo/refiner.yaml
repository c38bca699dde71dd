description: Simulated turbulence -> .npy cubes -> store -> refiner on 2 ranks -> report
stages:
  simulate: {command: "data simulate fit {dir}/simulated.zarr n=64 stride=2"}
  cubes: {command: "data export {dir}/simulated.zarr {dir}/cubes"}
  convert: {command: "data convert {dir}/cubes {dir}/turbulence.zarr"}
  train:
    command: train refiner/default --store {dir}/turbulence.zarr --out {dir}/run train.steps=250 train.batch=2 train.validate_every=50
    resources: {tasks_per_node: 2}
  evaluate: {command: "evaluate {dir}/run"}
  report: {command: "report {dir}/run"}
