"""Our paged attention beside torch's on the same batches, on one thread. Both gather the same pages."""

import sys
import timeit

import numpy as np
from threadpoolctl import threadpool_limits

from sim_kernels import paged_attention

try:
    import torch
except ImportError:
    print("attention: skipped, as torch is not installed")
    sys.exit()

BATCHES = {
    "64 decodes at 128": [(128, 2)] * 64,
    "8 decodes at 2,048": [(2048, 2)] * 8,
    "a prefill of 2,048": [(2048, 2048)],
    "mixed": [(1500, 500), *[(900, 2)] * 7],
}


def by_torch(q, k_cache, v_cache, *, cu_seqlens_q, seq_lens, block_table, scale):
    out = []
    for rows, length, table in zip(torch.from_numpy(q).split(np.diff(cu_seqlens_q).tolist()), seq_lens, block_table):
        pages = table[: -(-length // k_cache.shape[2])]
        k, v = (torch.from_numpy(c[pages]).transpose(0, 1).flatten(1, 2)[None, :, :length] for c in (k_cache, v_cache))
        whole = bool(len(rows) == length)
        mask = None if whole else torch.ones(len(rows), length, dtype=torch.bool).tril(length - len(rows))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            rows.transpose(0, 1)[None], k, v, mask, is_causal=whole, scale=scale, enable_gqa=True
        )
        out.append(mixed[0].transpose(0, 1))
    return torch.cat(out).numpy()


def compare(name, batch):
    rng, (lengths, rows) = np.random.default_rng(0), np.array(batch).T
    table = rng.permutation(32 * len(batch)).reshape(-1, 32)
    args = [rng.standard_normal(s, np.float32) for s in ((rows.sum(), 4, 16), *[(table.size, 2, 64, 16)] * 2)]
    keywords = {"cu_seqlens_q": np.append(0, rows.cumsum()), "seq_lens": lengths, "block_table": table, "scale": 0.25}
    np.testing.assert_allclose(paged_attention(*args, **keywords), by_torch(*args, **keywords), atol=1e-4)
    ours, theirs = (min(timeit.repeat(lambda f=f: f(*args, **keywords), number=3)) for f in (paged_attention, by_torch))
    print(f"attention, {name:<22} {ours / theirs:5.2f} times torch's time")


torch.set_num_threads(1)
with threadpool_limits(1):
    for item in BATCHES.items():
        compare(*item)
