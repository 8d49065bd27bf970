"""`serve`: the simulated engine behind the OpenAI API, paced by the clock."""
