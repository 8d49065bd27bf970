"""What decides each batch: the built-in scheduler, its policies, fast-forwarding, and users' schedulers."""
