"""What a user starts: commands, launchers, Slurm, pipelines, collection and reports."""
