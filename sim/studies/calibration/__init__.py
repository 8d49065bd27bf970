"""Measurements, the score of predictions against them, and the fit of a profile."""
