"""Calls other people's kernels with a batch in mixstep's convention.

A reproducer holds a copy of these modules. So they import nothing from mixstep but each other, on one line each.
"""
