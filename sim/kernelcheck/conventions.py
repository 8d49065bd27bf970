"""One batch as the arguments of each library's attention call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Keywords = dict[str, Any]
"""Arrays and scalars, under the names that one library gives them."""
Call = tuple[list[Array], Keywords]


def _offsets(counts: Array) -> Array:
    return np.append(0, counts.cumsum()).astype(np.int32)


def _paddle(q: Array, k: Array, v: Array, rows: Array, lengths: Array, table: Array, scale: float) -> Call:
    return [q, k, v], {"cu_seqlens_q": _offsets(rows), "seq_lens": lengths, "block_table": table, "scale": scale}


def _flash_attention(q: Array, k: Array, v: Array, rows: Array, lengths: Array, table: Array, scale: float) -> Call:
    keywords = {"cu_seqlens_q": _offsets(rows), "seqused_k": lengths, "block_table": table, "softmax_scale": scale}
    return [q, k.swapaxes(1, 2), v.swapaxes(1, 2)], keywords | {
        "max_seqlen_q": rows.max(),
        "max_seqlen_k": lengths.max(),
        "causal": True,
    }


def _flashinfer_heads_first(
    q: Array, k: Array, v: Array, rows: Array, lengths: Array, table: Array, scale: float
) -> Call:
    pages = -(-lengths // k.shape[2])
    return [q, np.stack([k, v], 1)], {
        "qo_indptr": _offsets(rows),
        "paged_kv_indptr": _offsets(pages),
        "paged_kv_indices": table[np.arange(table.shape[1]) < pages[:, None]],
        "paged_kv_last_page_len": (lengths - 1) % k.shape[2] + 1,
        "sm_scale": scale,
    }


def _flashinfer(*batch: Any) -> Call:
    (q, cache), keywords = _flashinfer_heads_first(*batch)
    return [q, cache.swapaxes(2, 3)], keywords


CONVENTIONS: dict[str, Callable[..., Call]] = {
    "paddle": _paddle,
    "flash-attn": _flash_attention,
    "flashinfer": _flashinfer,
    "flashinfer-hnd": _flashinfer_heads_first,
}
