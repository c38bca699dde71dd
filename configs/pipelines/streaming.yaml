description: Pretrain the FNO -> fine-tune as E033 -> replay array for each adapter -> one table
vars:
  simulated: null  # stores
  measured: null
  finetune: streaming/e033-holdout
  adapters: none,e033,calibrated
  parts: "4"
  set: []  # overrides for both runs
stages:
  pretrain:
    command: train streaming/pretrain --store {simulated} --out {dir}/pretrained {set}
  finetune:
    # Simulation and experiment need not share their time step or spacing.
    command: train {finetune} --store {measured} --out {dir}/finetuned --init {dir}/pretrained --allow-mismatch {set}
  replay:
    command: replay {dir}/finetuned
    sweep: {adapter: "{adapters}"}
    array: "{parts}"
  collect:
    command: collect {dir}
  report:
    command: report {dir}
