"""Trained weights at work: loading them, and evaluations and samples as resumable work."""
