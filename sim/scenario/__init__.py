"""Scenarios: the schema, loading, and engines' own config files."""
