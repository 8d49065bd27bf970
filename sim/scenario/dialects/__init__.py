"""Each engine's own names for its settings, to and from our keys."""
