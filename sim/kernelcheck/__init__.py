"""`check-kernel`: a user's kernel against a float64 reference, on real and boundary batches."""
