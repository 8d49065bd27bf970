"""A live server that needs no GPU, and a client that tests real ones."""
