"""Processes: where this one stands among its ranks, what stops it, and how it starts and hears from others."""

from jobs.launch.environment import slurm_port
from jobs.launch.stopping import die_on_signals

__all__ = ["die_on_signals", "slurm_port"]
