"""Finds the commands that start an engine in scripts, manifests, Compose files and Helm values. Nothing is run."""
