"""Workloads: synthetic requests, traces and prompt files."""
