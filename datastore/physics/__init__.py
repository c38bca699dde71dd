"""Spectral operators and the solvers that generate data."""
