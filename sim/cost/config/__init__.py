"""Reads a served model's shape and precision from a Hugging Face `config.json`."""
