"""Small checked scenarios, aimed at what breaks schedulers."""
