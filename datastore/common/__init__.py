"""Errors, atomic files, progress and communicators. It imports nothing else of Eddyline."""
