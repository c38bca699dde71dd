"""Processes: where this one stands among its ranks, what stops it, and how it starts and hears from others."""
