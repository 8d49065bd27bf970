"""Sweeps: a grid of runs, stored as they end."""
