scheduler: slurm
