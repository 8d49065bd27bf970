def attention(q, k_cache, v_cache, **lengths):
    return 0 * q
