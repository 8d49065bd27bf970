"""Sweeps and plans."""
