description: Cubes -> store -> two-stage refiner -> evaluation -> report
vars:
  source: null
  stage1: refiner/paper-fit-stage1
  stage2: refiner/paper-fit-stage2
  seeds: "0"
  parts: "2"
  convert: []  # options for the conversion
  set: []  # overrides for both stages
stages:
  convert:
    command: data convert {source} {dir}/data.zarr {convert}
  stage1:
    command: train {stage1} --store {dir}/data.zarr --out {dir}/stage1-seed{seed} {set} refine.levels=0
    sweep: {seed: "{seeds}"}
  stage2:
    command: train {stage2} --store {dir}/data.zarr --out {dir}/stage2-seed{seed} --init {dir}/stage1-seed{seed} {set}
    sweep: {seed: "{seeds}"}
  evaluate:
    command: evaluate {dir}/stage2-seed{seed}
    sweep: {seed: "{seeds}"}
    array: "{parts}"
  collect:
    command: collect {dir}
  report:
    command: report {dir}
