"""Bugs that real engines shipped. Each swaps one part for a wrong one when the engine is assembled."""
