"""The SimPy processes that drive a scheduler, a cost model and an executor, and the logs that watch them."""
