"""Numpy kernels for packed, ragged batches on a paged KV cache. They know nothing of the simulator."""

from sim_kernels.attention import paged_attention
from sim_kernels.fused import fused_attention, rope_cache_write

__all__ = ["fused_attention", "paged_attention", "rope_cache_write"]
