description: The four objectives on CIFAR-10 -> FID for each sampler -> one table
vars:
  source: null  # CIFAR-10 in any of its forms
  recipe: vtvfm/cifar10
  parts: "16"
  set: []
stages:
  convert:
    command: data convert {source} {dir}/cifar10.zarr
  train:
    command: train {recipe} --store {dir}/cifar10.zarr --out {dir}/{objective.preset} {set}
    sweep: {objective.preset: [acc, acc_cons, acc_adm, full]}
  evaluate:
    command: evaluate {dir}/{objective} sampler=all
    sweep: {objective: [acc, acc_cons, acc_adm, full]}
    array: "{parts}"
  collect:
    command: collect {dir}
  report:
    command: report {dir}
