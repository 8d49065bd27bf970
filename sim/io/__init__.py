"""Files, tables, users' code and worker processes."""
