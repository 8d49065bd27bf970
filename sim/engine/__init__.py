"""The serving engine: requests, the scheduler, the block pool and the SimPy processes that drive them."""
