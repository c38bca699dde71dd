"""Submission: profiles, plans, the Slurm and local schedulers, and the state of what they run."""
