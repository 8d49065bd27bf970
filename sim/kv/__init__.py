"""KV memory as a scheduler sees it: the block pool, the prefix cache and the encoder cache."""
