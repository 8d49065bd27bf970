"""`probe`: tests and measures a live server that speaks the OpenAI API."""
