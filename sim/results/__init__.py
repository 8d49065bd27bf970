"""What a run leaves: its summary, its record and its folder."""
