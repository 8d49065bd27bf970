"""Many runs: sweeps, plans, calibration, and the searches behind `shrink` and `diagnose`."""
