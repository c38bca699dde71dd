description: Every row of FlowRefiner's published table of schedules, on a store of yours
vars:
  store: null
  seeds: "0"
  set: []
stages:
  base:
    command: train refiner/paper-fit-stage1 --store {store} --out {dir}/base-seed{seed} {set}
    sweep: {seed: "{seeds}"}
  one-level:
    command: >
      train refiner/paper-fit-stage2 --store {store} --out {dir}/{refine.schedule}-seed{seed}
      --init {dir}/base-seed{seed} refine.levels=1 {set}
    sweep: {refine.schedule: [linear, ddpm, ddpm_large], seed: "{seeds}"}
  fixed-range:
    command: >
      train refiner/paper-fit-stage2 --store {store} --out {dir}/k{refine.levels}-seed{seed}
      --init {dir}/base-seed{seed} {set}
    sweep: {refine.levels: [2, 4], seed: "{seeds}"}
    after: [base]
  K0:
    command: evaluate {dir}/base-seed{seed}
    sweep: {seed: "{seeds}"}
    after: [base]
  # The rows that name no N get the 10 Euler steps that the authors' code takes by default.
  K1:
    command: evaluate {dir}/{schedule}-seed{seed} substeps=10
    sweep: {schedule: [linear, ddpm, ddpm_large], seed: "{seeds}"}
    after: [one-level]
  fixed:
    command: evaluate {dir}/k{K}-seed{seed} substeps=10
    sweep: {K: [2, 4], seed: "{seeds}"}
    after: [fixed-range]
  fixed-K2-N2:
    command: evaluate {dir}/k2-seed{seed} substeps=2
    sweep: {seed: "{seeds}"}
    after: [fixed-range]
  collect:
    command: collect {dir}
    after: [K0, K1, fixed, fixed-K2-N2]
  report:
    command: report {dir}
