description: The seven 2D sets -> one checkpoint each -> summary.csv
vars:
  datasaurus: null  # the table from `eddyline data fetch datasaurus`
  recipe: vtvfm/toy
  shapes: moons,swissroll,checkerboard,lines,tree,star
  set: []
stages:
  generate:
    command: data simulate points {dir}/{shape}.zarr
    sweep: {shape: "{shapes}"}
  dino:
    command: data convert {datasaurus} {dir}/dino.zarr --dataset dino
    after: []
  train:
    command: train {recipe} --store {dir}/{shape}.zarr --out {dir}/{shape} {set}
    sweep: {shape: "dino,{shapes}"}
    after: [generate, dino]
  evaluate:
    command: evaluate {dir}/{shape}
    sweep: {shape: "dino,{shapes}"}
  collect:
    command: collect {dir}
  report:
    command: report {dir}
