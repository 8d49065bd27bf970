"""What runs a batch: numpy kernels, or nothing but acceptance draws."""
