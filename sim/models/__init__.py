"""Numeric models: the weights that set a run's tokens."""
