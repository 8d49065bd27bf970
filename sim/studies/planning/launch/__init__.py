"""A planned deployment in the real engine's own terms."""
