"""Job folders, and the two schedulers that run their tasks: Slurm and this machine."""
