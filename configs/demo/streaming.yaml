description: Simulated PIV of a wake -> compact forecaster -> replay of an unseen Reynolds number -> report
stages:
  simulate: {command: "data simulate wake {dir}/wake.zarr re=[6300,10125,12675,16500] aoa=[10,20] frames=300"}
  split: {command: "data split {dir}/wake.zarr --test re=12675"}
  train: {command: "train streaming/default --store {dir}/wake.zarr --out {dir}/run train.steps=500"}
  replay: {command: "replay {dir}/run"}
  report: {command: "report {dir}/run"}
