"""The whole operator, with lengths by slot as Paddle passes them."""

import numpy as np

from sim_kernels.arrays import Floats, Ints, cumulative, ragged_range
from sim_kernels.attention import paged_attention
from sim_kernels.cache_write import WritePaths, slot_mapping


def packed_slots(seq_lens_encoder: Ints, seq_lens_this_time: Ints) -> Ints:
    """The busy slots in packed order: prefills, then decodes."""
    order: Ints = (seq_lens_encoder == 0).argsort(kind="stable")
    return order[seq_lens_this_time[order] > 0]


def rope_cache_write(
    qkv: Floats,
    k_cache: Floats,
    v_cache: Floats,
    *,
    seq_lens_encoder: Ints,
    seq_lens_decoder: Ints,
    seq_lens_this_time: Ints,
    block_table: Ints,
    cos: Floats,
    sin: Floats,
    scale: float = 1.0,
    paths: WritePaths = WritePaths(),  # noqa: B008 - immutable
) -> Floats:
    """Write the keys and values of qkv [tokens, q_heads + 2 * kv_heads, head_dim], and return the rotated q."""
    busy = packed_slots(seq_lens_encoder, seq_lens_this_time)
    rows = seq_lens_this_time[busy]
    index = ragged_range(seq_lens_decoder[busy], rows)
    slots = slot_mapping(block_table, busy.repeat(rows), index, k_cache.shape[2])
    groups = paths.plan(rows.tolist(), int(np.count_nonzero(seq_lens_encoder[busy])), cos, sin, slots)
    return np.concatenate([path(qkv, group, k_cache, v_cache) for path, group in groups])


def fused_attention(
    qkv: Floats,
    k_cache: Floats,
    v_cache: Floats,
    *,
    seq_lens_encoder: Ints,
    seq_lens_decoder: Ints,
    seq_lens_this_time: Ints,
    block_table: Ints,
    cos: Floats,
    sin: Floats,
    scale: float,
    paths: WritePaths = WritePaths(),  # noqa: B008 - immutable
) -> Floats:
    """`rope_cache_write`, then attention. Returns [tokens, q_heads, head_dim]."""
    q = rope_cache_write(
        qkv,
        k_cache,
        v_cache,
        seq_lens_encoder=seq_lens_encoder,
        seq_lens_decoder=seq_lens_decoder,
        seq_lens_this_time=seq_lens_this_time,
        block_table=block_table,
        cos=cos,
        sin=sin,
        paths=paths,
    )
    busy = packed_slots(seq_lens_encoder, seq_lens_this_time)
    rows = seq_lens_this_time[busy]
    return paged_attention(
        q,
        k_cache,
        v_cache,
        cu_seqlens_q=cumulative(rows),
        seq_lens=seq_lens_decoder[busy] + rows,
        block_table=block_table[busy],
        scale=scale,
    )
