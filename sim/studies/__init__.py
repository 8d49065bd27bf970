"""Questions that take many runs: sweeps, plans, calibration and debugging."""
