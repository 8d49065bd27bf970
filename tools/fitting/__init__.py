"""The parts of `fit_presets.py`."""
