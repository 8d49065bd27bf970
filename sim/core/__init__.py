"""Records, protocols, errors and limits: all that the parts of the engine have in common."""
