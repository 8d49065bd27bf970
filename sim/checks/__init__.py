"""Checks of a numeric run. None of them can tell which fault, if any, is on."""
