"""A plain kernel with a switch for each mistake, for `check-kernel` to judge. Names that start `bad_` are wrong."""

import functools
import os
import time

import numpy as np


def attention(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale, bug="", dtype=np.float32):
    _, kv_heads, size, dim = k_cache.shape
    out = np.zeros(q.shape, dtype)
    for seq, length in enumerate(seq_lens[: 256 if bug == "batch_256" else None]):
        rows = slice(cu_seqlens_q[seq], cu_seqlens_q[seq + 1])
        count, blocks = rows.stop - rows.start, block_table[seq, : -(-length // size)]
        blocks = {"sorted_blocks": np.sort(blocks), "int16_ids": blocks.astype(np.int16)}.get(bug, blocks)
        keys = len(blocks) * size if bug == "reads_whole_blocks" else length
        last = np.arange(count)[:, None] + length - count
        seen = np.arange(keys) <= (length - 1 if bug == "drafts_see_ahead" and count < 7 else last)
        seen = seen & {"window": np.arange(keys) > last - 4096, "skips_key_1024": np.arange(keys) != 1024}.get(
            bug, True
        )
        for head in range(q.shape[1]):
            own = head % kv_heads if bug == "interleaved_heads" else head // (q.shape[1] // kv_heads)
            k, v = (cache[blocks, own].reshape(-1, dim)[:keys].astype(dtype) for cache in (k_cache, v_cache))
            scores = (q[rows, head].astype(dtype) @ k.T) * dtype(dim**-0.5 if bug == "own_scale" else scale)
            scores = 50 * np.tanh(scores / 50) if bug == "softcap" else scores
            scores = np.where(seen, scores, -1e4 if bug == "finite_mask" else -np.inf)
            top = scores.max(1, keepdims=True)
            weights = np.exp(scores - {"no_max": 0, "max_from_zero": np.maximum(top, 0)}.get(bug, top))
            weights /= weights.sum(1, keepdims=True, dtype=np.float32) + (1e-3 if bug == "epsilon" else 0)
            out[rows, head] = weights @ v
    if bug == "scales_q_in_place":
        q *= scale
    return out


BUGS = """batch_256 sorted_blocks int16_ids reads_whole_blocks drafts_see_ahead window skips_key_1024 interleaved_heads
own_scale softcap finite_mask no_max max_from_zero epsilon scales_q_in_place""".split()  # noqa: SIM905
globals().update({f"bad_{bug}": functools.partial(attention, bug=bug) for bug in BUGS})
half = functools.partial(attention, dtype=np.float16)


def online(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale):
    """Sums block by block, last block first."""
    out, size, group = np.zeros_like(q), k_cache.shape[2], q.shape[1] // k_cache.shape[1]
    for first, end, length, table in zip(cu_seqlens_q, cu_seqlens_q[1:], seq_lens, block_table):
        top, total, mixed = np.float32(-1e30), 0, 0
        for start in reversed(range(0, length, size)):
            k, v = (c[table[start // size], :, : length - start].repeat(group, 0) for c in (k_cache, v_cache))
            scores = q[first:end].swapaxes(0, 1) @ k.swapaxes(1, 2) * np.float32(scale)
            scores[:, start + np.arange(k.shape[1]) > np.arange(length - end + first, length)[:, None]] = -np.inf
            before, top = top, np.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = np.exp(scores - top), np.exp(before - top)
            total, mixed = total * fade + weights.sum(-1, keepdims=True), mixed * fade + weights @ v
        out[first:end] = (mixed / total).swapaxes(0, 1)
    return out


def by_torch(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale):
    import torch

    out = []
    for rows, length, table in zip(q.split(cu_seqlens_q.diff().tolist()), seq_lens.tolist(), block_table):
        k, v = (c[table[table >= 0].long()].transpose(0, 1).flatten(1, 2)[:, :length] for c in (k_cache, v_cache))
        mask = torch.ones(len(rows), length, dtype=torch.bool).tril(length - len(rows))
        attend = torch.nn.functional.scaled_dot_product_attention
        out.append(
            attend(rows.transpose(0, 1)[None], k[None], v[None], mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)
        )
    return torch.cat(out)


def flash(q, k, v, *, cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k, block_table, softmax_scale, causal):
    assert causal and max_seqlen_k == seqused_k.max() and max_seqlen_q == np.diff(cu_seqlens_q).max()
    lengths = {"cu_seqlens_q": cu_seqlens_q, "seq_lens": seqused_k, "block_table": block_table}
    return attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), **lengths, scale=softmax_scale)


def flashinfer(q, cache, *, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, sm_scale):
    pages = np.diff(paged_kv_indptr)
    table = np.array([np.resize(own, pages.max()) for own in np.split(paged_kv_indices, paged_kv_indptr[1:-1])])
    lengths = {"cu_seqlens_q": qo_indptr, "seq_lens": (pages - 1) * cache.shape[2] + paged_kv_last_page_len}
    return attention(q, *cache.transpose(1, 0, 3, 2, 4), **lengths, block_table=table, scale=sm_scale)


def fused_without_offset(*args, **keywords):
    from sim_kernels import fused_attention
    from sim_kernels.cache_write import WritePaths, write_prefill

    return fused_attention(*args, **keywords, paths=WritePaths(multi_decode=write_prefill))


def write_interleaved(qkv, k_cache, v_cache, **keywords):
    """Neighbours become halves, go through the built-in kernel, and come back."""
    from sim_kernels import rope_cache_write

    order = np.argsort(np.arange(qkv.shape[-1]) % 2, kind="stable")
    k, v = k_cache[..., order], v_cache[..., order]
    q = rope_cache_write(qkv[..., order], k, v, **keywords)
    k_cache[..., order], v_cache[..., order] = k, v
    return q[..., order.argsort()]


def write_and_scribble(qkv, k_cache, v_cache, **keywords):
    from sim_kernels import rope_cache_write

    k_cache[-1, :, -1] = 0
    return rope_cache_write(qkv, k_cache, v_cache, **keywords)


def raises(*args, **keywords):
    print("noise")
    raise RuntimeError("no such launch")


def crashes(*args, **keywords):
    os._exit(9)


def hangs(*args, **keywords):
    time.sleep(60)


def flattens(*args, **keywords):
    return attention(*args, **keywords).ravel()
