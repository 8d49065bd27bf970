"""`mixstep audit`: an engine's recorded steps, replayed through the kernels and the checks."""
