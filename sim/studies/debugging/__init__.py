"""From a symptom or a failed run to its cause: incidents, shrinking and diagnosis."""
